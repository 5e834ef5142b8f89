// The Curves tab: the metrics that say how a run is going, and then all others by their role.

const SPEED = /^(seconds|tokens|tokens_per_second)(\/|$)/;
const EXACT = /\/(lr|temperature)$/; // schedules, which smoothing would only shift
const VITAL = "loss accuracy margin no_signal response_length truncated entropy kl grad_norm".split(" ");
const WINDOWS = [1, 2, 3, 5, 10, 20, 30, 50, 100, 200];
const MOST_LEGEND_RUNS = 6;
const MOST_LARGE_CHARTS = 4;

/** [title, names, whether its charts are large]. No metric is in two sections. */
function metricSections(names) {
  const isPlain = (name) => !name.includes("/") && !SPEED.test(name);
  const reports = new Set([...report.runs.flatMap((run) => run.reports), ...names.filter(isPlain)]);
  const rank = (name) => {
    const [owner, key] = name.split("/");
    if (SPEED.test(name)) return -1;
    if (key === "mean" || key === undefined) return reports.has(owner) ? 1 : 0;
    return VITAL.includes(key) && !reports.has(owner) ? 2 + VITAL.indexOf(key) : -1;
  };
  const free = names.filter((name) => !state.pinned.includes(name));
  const others = free.filter((name) => rank(name) < 0 && !SPEED.test(name));
  const ranked = free.filter((name) => rank(name) >= 0).sort((a, b) => rank(a) - rank(b));
  // Without rewards, the loss is the result.
  const hasRewards = names.some((name) => rank(name) === 0);
  const results = ranked.filter((name) => rank(name) < (hasRewards ? 2 : 3));
  return [
    ["Pinned", state.pinned.filter((name) => names.includes(name)), true],
    ["Results", results, results.length <= MOST_LARGE_CHARTS],
    ["Training", ranked.slice(results.length)],
    ...grouped(others, (name) => name.split("/")[0]),
    ["Speed", free.filter((name) => SPEED.test(name)).sort((a, b) => a.includes("/") - b.includes("/"))],
  ];
}

function smoothing() {
  return state.smoothing ?? WINDOWS.findLast((it) => it <= Math.max(1, lastStep() / 40));
}

const lastStep = () => Math.max(1, most(shownRuns().map((run) => run.step)));

function linesOf(name) {
  const window = EXACT.test(name) ? 1 : smoothing();
  return shownRuns()
    .filter((run) => run.curves.has(name))
    .map((run) => {
      const curve = run.curves.get(name);
      if (curve.window !== window) {
        curve.window = window;
        curve.smooth = window > 1 && !isSparse(curve.steps) ? smoothed(curve.values, window) : null;
      }
      return { run, ...curve };
    });
}

/** Those of a run that got so far, and of the validation if the metric is one's. */
function showSamplesAt(metric, step) {
  const runs = [chosenSet()?.run, ...shownRuns()].filter((run) => run?.sets.length);
  const run = runs.find((it) => it.step >= step && it.curves.has(metric)) ?? runs[0];
  if (!run) return;
  const set = run.sets.find((it) => it.role === metric.split("/")[0]) ?? run.sets[0];
  const steps = set.groups.map((it) => it.step);
  const closest = steps[nearest(steps, step)];
  const unfiltered = { sampleQuery: "", sampleFilter: "all", sampleChosen: null };
  go({ tab: "samples", run: run.name, set: set.name, sampleFrom: closest, sampleTo: closest, ...unfiltered });
}

function metricCard(name, onPin, onZoom) {
  const latest = el("div.latest");
  const describe = () => {
    const lines = linesOf(name);
    const values = lines.map((line) => {
      const title = `${line.run.name} at step ${whole(line.steps.at(-1))}${line.smooth ? ", smoothed" : ""}`;
      return el("span", { title }, swatch(line.run), number((line.smooth ?? line.values).at(-1), 3));
    });
    fill(latest, lines.length <= MOST_LEGEND_RUNS && values);
    const steps = [state.from ?? Math.min(1, least(lines.map((it) => it.steps[0]))), state.to ?? lastStep()];
    return { lines, steps, log: state.logScale.includes(name), outliers: state.outliers };
  };
  const chart = new Chart(describe, { onPick: (step) => showSamplesAt(name, step), onZoom });
  const switchOf = (text, title, key, after) => {
    const ariaPressed = () => String(state[key].includes(name));
    const onclick = ({ target }) => {
      toggle(key, name);
      target.ariaPressed = ariaPressed();
      after();
    };
    return el("button.quiet", { title, onclick, ariaPressed: ariaPressed() }, text);
  };
  const switches = [
    switchOf("log", "Logarithmic scale", "logScale", () => chart.draw()),
    switchOf("pin", "Show it first, and larger", "pinned", onPin),
  ];
  return el("figure", {}, el("figcaption", {}, el("h3", { title: name }, name), switches), latest, chart.element);
}

function curvesTab() {
  const names = [...new Set(shownRuns().flatMap((run) => [...run.curves.keys()]))];
  if (!names.length) return el("p.empty", {}, "No shown run has ended a step yet.");
  const list = el("div.scroll.sections");
  const zoom = el("button", { onclick: () => onZoom(null, null) });
  const showZoom = () => {
    zoom.hidden = state.from === null;
    fill(zoom, `Steps ${whole(state.from)} to ${whole(state.to)} ✕`);
  };
  const onZoom = (from, to) => {
    remember({ from, to });
    showZoom();
    redrawCharts();
  };
  const showList = () => {
    const pattern = patternOf(state.metricQuery);
    const sections = metricSections(names)
      .map(([title, all, isLarge]) => [title, all.filter((name) => !pattern || pattern.test(name)), isLarge])
      .filter(([, found]) => found.length)
      .map(([title, found, isLarge]) => {
        const open = Boolean(pattern) || !state.closed.includes(title);
        const onclick = () => pattern || toggle("closed", title);
        const summary = el("summary", { onclick }, title, el("span.count", {}, found.length));
        const cards = found.map((name) => metricCard(name, showList, onZoom));
        return el("details", { open }, summary, el(isLarge ? "div.cards.large" : "div.cards", {}, cards));
      });
    fill(list, sections.length ? sections : el("p.empty", {}, "No metric has such a name."));
  };
  const windowText = () => (smoothing() > 1 ? `${smoothing()} steps` : "off");
  const shownWindow = el("output", {}, windowText());
  const slider = el("input", { type: "range", max: WINDOWS.length - 1, value: WINDOWS.indexOf(smoothing()) });
  slider.oninput = () => {
    remember({ smoothing: WINDOWS[slider.value] });
    fill(shownWindow, windowText());
    redrawCharts();
  };
  const toolbar = el(
    "div.toolbar",
    {},
    searchBox("Search metrics", state.metricQuery, (metricQuery) => (remember({ metricQuery }), showList())),
    labelled("Smoothing", [slider, shownWindow], "Validations and schedules are never smoothed"),
    checkbox("Fit outliers", state.outliers, (outliers) => (remember({ outliers }), redrawCharts())),
    zoom,
    el("span.hint", {}, `Drag to zoom.${chosenSet() ? " Click a step for its samples." : ""}`),
  );
  showZoom();
  showList();
  return [toolbar, list];
}
