// The Samples tab: a line for each group, to search, filter and sort.

const GROUP_FILTERS = [
  ["all", "All groups", () => true],
  ["failed", "All samples fail", (group, limit) => passRate(group.rewards, limit) === 0],
  ["passed", "All samples pass", (group, limit) => passRate(group.rewards, limit) === 1],
  ["signal", "Rewards differ", (group) => group.spread > 0],
  ["flat", "No signal", (group) => group.spread === 0 && group.rewards.length > 1],
  ["truncated", "Some truncated", (group) => group.truncated > 0],
  ["unscored", "Some unscored", (group) => group.rewards.length < group.size],
];
const SCOPES = [["all", "in all text"], ["prompts", "in prompts"], ["completions", "in completions"]];

function noSamples() {
  return el("p.empty", {}, "No shown run has logged samples. A run logs them when a reward scores what it generated.");
}

/** The choice of run and reward, and of what counts as a failure. */
function setControls(set) {
  const names = (items) => items.map((it) => [it.name, it.name]);
  const runs = shownRuns().filter((run) => run.sets.length);
  const anew = { sampleChosen: null, promptChosen: null };
  const setLimit = (limit) => {
    const others = state.failsAt.filter(([name]) => name !== set.name);
    go({ failsAt: limit === null ? others : [...others, [set.name, limit]] });
  };
  return [
    runs.length > 1 && labelled("Run", dropdown(names(runs), set.run.name, (run) => go({ run, ...anew }))),
    labelled("Reward", dropdown(names(set.run.sets), set.name, (name) => go({ set: name, ...anew }))),
    labelled("fails at ≤", numberBox(Number(failsAt(set).toPrecision(4)), "", setLimit)),
  ];
}

/** Gives `goesOn` for a search: it shows the progress, and is false once a later search has begun. */
function beginSearch(status) {
  const request = (status.request = {});
  return (share) => {
    const isCurrent = status.request === request && status.isConnected;
    if (isCurrent) fill(status, `Searching… ${percent(share)}`);
    return isCurrent;
  };
}

const preview = (prompt) => visible(report.previews[prompt]);

function groupColumns(set) {
  const limit = failsAt(set);
  const numeric = (name, title, value, text = (it) => number(it, 3)) => {
    return { name, title, value, cell: (it) => text(value(it)) };
  };
  return [
    numeric("step", "", (it) => it.step, whole),
    { name: "prompt", wide: true, value: (it) => report.previews[it.prompt], cell: (it) => preview(it.prompt) },
    { name: "passes", value: (it) => passRate(it.rewards, limit), cell: (it) => outcomes(it.rewards, limit) },
    numeric("reward", "The mean", (it) => it.mean),
    numeric("spread", "The highest reward less the lowest", (it) => it.spread),
    ...(set.groups.some((it) => it.length !== null)
      ? [
          numeric("tokens", "The mean", (it) => it.length, whole),
          numeric("cut", "Truncated samples", (it) => it.truncated, (it) => (it ? String(it) : "")),
        ]
      : []),
  ];
}

function samplesTab() {
  const set = chosenSet();
  if (!set) return noSamples();
  const [pane, status] = [el("div.scroll.detail"), el("div.status", { role: "status" })];
  const table = new Table(groupColumns(set), "sampleSort", (group) => {
    remember({ sampleChosen: group?.position ?? null });
    showGroup(pane, set, group, patternOf(state.sampleQuery));
  });
  const update = async (changes) => {
    remember(changes);
    const goesOn = beginSearch(status);
    const [, , passes] = GROUP_FILTERS.find(([name]) => name === state.sampleFilter) ?? GROUP_FILTERS[0];
    const [from, to, limit] = [state.sampleFrom ?? -Infinity, state.sampleTo ?? Infinity, failsAt(set)];
    let groups = set.groups.filter((it) => it.step >= from && it.step <= to && passes(it, limit));
    const pattern = patternOf(state.sampleQuery);
    if (pattern) {
      const search = (scope, how) => ([scope, "all"].includes(state.sampleScope) ? how(groups, pattern, goesOn) : null);
      const prompts = await search("prompts", searchPrompts);
      const completions = await search("completions", searchCompletions);
      if (!goesOn(1)) return;
      groups = groups.filter((it) => prompts?.has(it.prompt) || completions?.has(it.completions));
    }
    const partial = report.share < 1 && `. The page has the completions of ${percent(report.share)} of all groups`;
    fill(status, `${whole(groups.length)} of ${counted(set.groups.length, "group")}`, partial);
    table.show(groups, "No group matches.", (it) => it.position === state.sampleChosen);
  };
  const change = (key) => (value) => update({ [key]: value, sampleChosen: null });
  const toolbar = el(
    "div.toolbar",
    {},
    searchBox("Search text, or /regex/", state.sampleQuery, change("sampleQuery")),
    Object.assign(dropdown(SCOPES, state.sampleScope, change("sampleScope")), { ariaLabel: "Where to search" }),
    labelled("Show", dropdown(GROUP_FILTERS, state.sampleFilter, change("sampleFilter"))),
    labelled("Steps", numberBox(state.sampleFrom, "first", change("sampleFrom"))),
    labelled("to", numberBox(state.sampleTo, "last", change("sampleTo"))),
    setControls(set),
  );
  queueMicrotask(() => update({}));
  return [toolbar, el("div.split", {}, el("div.master", {}, status, table.element), pane)];
}
