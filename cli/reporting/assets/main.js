// The header, and the switch between tabs.

const TABS = new Map([
  ["curves", ["Curves", curvesTab]],
  ["samples", ["Samples", samplesTab]],
  ["prompts", ["Prompts", promptsTab]],
  ["settings", ["Settings", settingsTab]],
]);
const THEMES = ["auto", "light", "dark"];
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const main = document.querySelector("main");

function go(changes) {
  remember(changes);
  render();
}

function tabNote(name) {
  const set = chosenSet();
  if (name === "samples" && set) return whole(shownRuns().reduce((sum, run) => sum + run.samples, 0));
  if (name === "prompts" && set) {
    const limit = failsAt(set);
    const count = rowsOf(set).filter((row) => passRate(row.rewards, limit) === 0).length;
    return count ? `${whole(count)} always ${count === 1 ? "fails" : "fail"}` : null;
  }
  const lines = name === "settings" ? compareSettings(withSettings(shownRuns())) : [];
  const count = lines.filter((it) => it.differs && it.written).length;
  return count ? `${count} ${count === 1 ? "differs" : "differ"}` : null;
}

function runButton(run, distinction) {
  const onclick = (event) => {
    if (event.shiftKey) remember({ hidden: report.runs.filter((it) => it !== run).map((it) => it.name) });
    else toggle("hidden", run.name);
    render();
  };
  const ariaPressed = String(!state.hidden.includes(run.name));
  const title = "Click to show or hide it, and shift-click to show it alone";
  const progress = run.step < run.steps ? `step ${whole(run.step)} of ${whole(run.steps)}` : counted(run.step, "step");
  const note = el("span.muted", {}, [distinction, progress].filter(Boolean).join(" · "));
  return el("button.run", { onclick, ariaPressed, title }, swatch(run), el("b", {}, run.name), note);
}

function render() {
  const isDark = state.theme === "dark" || (state.theme === "auto" && prefersDark.matches);
  document.documentElement.className = isDark ? "dark" : "light";
  const tabs = [...TABS].map(([tab, [title]]) => {
    const note = tabNote(tab);
    const properties = { role: "tab", ariaSelected: String(tab === state.tab), onclick: () => go({ tab }) };
    return el("button", properties, title, note && [" ", el("span.count", {}, note)]);
  });
  const written = new Date(report.written * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const theme = dropdown(THEMES.map((it) => [it, it]), state.theme, (it) => go({ theme: it }));
  const notes = distinctions();
  fill(
    document.querySelector("header"),
    el(
      "div.bar",
      {},
      el("h1", {}, "distrl"),
      el("nav", { role: "tablist" }, tabs),
      el("span.hint", {}, `Written ${written}`),
      labelled("Theme", theme),
    ),
    el("div.runs", {}, report.runs.map((run) => runButton(run, notes.get(run)))),
    report.runs.flatMap((run) => run.warnings).map((it) => el("div.warning", {}, `Warning: ${it}`)),
  );
  const [, makeTab] = TABS.get(state.tab) ?? TABS.get("curves");
  const place = () => main.querySelector(".sections");
  const scroll = main.dataset.tab === state.tab ? place()?.scrollTop : 0;
  fill(main, shownRuns().length ? makeTab() : el("p.empty", {}, "All runs are hidden. Click one above to show it."));
  main.dataset.tab = state.tab;
  place()?.scrollTo(0, scroll);
  tooltip.hidden = true;
  redrawCharts();
}

addEventListener("unhandledrejection", ({ reason }) => {
  document.querySelector("header").append(el("div.warning", {}, `Error: ${reason.message}`));
});

loadState();
loadReport().then(() => {
  document.title = `${report.runs.map((run) => run.name).join(", ")} · distrl`;
  render();
  prefersDark.onchange = render;
  addEventListener("popstate", () => (loadState(), render()));
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input")) return;
    event.preventDefault();
    main.querySelector("[type=search]")?.select();
  });
});
