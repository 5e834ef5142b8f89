// What the reader has chosen. It lives in the address, so it outlasts a reload of a report that was written again.

const DEFAULTS = {
  tab: "curves",
  theme: "auto",
  hidden: [], // names of runs
  metricQuery: "",
  smoothing: null, // null: by the runs' length
  outliers: false,
  from: null,
  to: null,
  pinned: [],
  logScale: [],
  closed: [], // sections of curves
  run: "",
  set: "",
  failsAt: [], // [set's name, reward] pairs
  sampleQuery: "",
  sampleScope: "all",
  sampleFilter: "all",
  sampleSort: ["step", -1],
  sampleFrom: null,
  sampleTo: null,
  sampleChosen: null,
  promptQuery: "",
  promptFilter: "fails",
  promptSort: ["samples", -1],
  promptChosen: null,
  settingQuery: "",
  allSettings: false,
};

const state = {};

function loadState() {
  Object.assign(state, DEFAULTS);
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    if (!Object.hasOwn(DEFAULTS, key)) continue;
    try {
      const value = typeof DEFAULTS[key] === "string" ? text : JSON.parse(text);
      if (Array.isArray(value) === Array.isArray(DEFAULTS[key])) state[key] = value;
    } catch {
      // An address that was cut short keeps the default.
    }
  }
}

/** Going to another tab is a step in the browser's history. */
function remember(changes) {
  const moves = changes.tab && changes.tab !== state.tab;
  Object.assign(state, changes);
  const pairs = Object.entries(state)
    .filter(([key, value]) => JSON.stringify(value) !== JSON.stringify(DEFAULTS[key]))
    .map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)]);
  history[moves ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(pairs)}`);
}

function toggle(key, item) {
  remember({ [key]: state[key].includes(item) ? state[key].filter((it) => it !== item) : [...state[key], item] });
}
