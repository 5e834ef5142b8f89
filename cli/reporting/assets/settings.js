// The Settings tab: a column for each run.

/** A line for each key of the runs that have a plan. */
function compareSettings(runs) {
  const keys = [...new Set(runs.flatMap((run) => [...run.settings.keys()]))];
  const lines = keys.map((key) => {
    const settings = runs.map((run) => run.settings.get(key));
    const values = settings.map((it) => it?.value);
    return { key, values, differs: new Set(values).size > 1, written: settings.some((it) => it?.written) };
  });
  // A key that only a later run has would else come after all blocks.
  return [...grouped(lines, (it) => it.key.split(".")[0]).values()].flat();
}

const withSettings = (runs) => runs.filter((run) => run.settings.size);

/** What tells each run from the others, if that can be said in a few words. */
function distinctions() {
  const runs = withSettings(report.runs);
  const lines = compareSettings(runs).filter((it) => it.differs && it.written && it.key !== "experiment.name");
  const brief = ({ key, values }, at) => `${key.split(".").at(-1)} ${values[at] ?? "unset"}`;
  return new Map(runs.map((run, at) => [run, lines.length <= 3 ? lines.map((it) => brief(it, at)).join(", ") : ""]));
}

function settingsTab() {
  const runs = withSettings(shownRuns());
  if (!runs.length) return el("p.empty", {}, "No shown run has a plan.json that can be read.");
  const all = compareSettings(runs);
  const list = el("div.scroll.sections");
  const section = (title, lines, pattern) => {
    const rows = lines.map(({ key, values, differs }) => {
      const cell = (value) => {
        const text = value === undefined ? el("span.muted", {}, "unset") : highlighted(value, pattern);
        return el(differs && value !== values[0] ? "td.changed" : "td", {}, text);
      };
      return el("tr", {}, el("th", {}, highlighted(key, pattern)), values.map(cell));
    });
    const heading = el("th", { colSpan: runs.length + 1 }, title, el("span.count", {}, lines.length));
    return lines.length > 0 && el("tbody", {}, el("tr.heading", {}, heading), rows);
  };
  const update = (changes) => {
    remember(changes);
    const pattern = patternOf(state.settingQuery);
    const found = all.filter((it) => !pattern || [it.key, ...it.values].some((text) => text && pattern.test(text)));
    const of = (differs, written) => found.filter((it) => it.differs === differs && it.written === written);
    const names = runs.map((run) => el("th", {}, swatch(run), run.name));
    const table = el(
      "table.settings",
      {},
      el("thead", {}, el("tr", {}, el("th"), names)),
      section("Settings that differ", of(true, true), pattern),
      section("Inferred values and defaults that differ", of(true, false), pattern),
      section(runs.length > 1 ? "The same in all runs" : "Settings", of(false, true), pattern),
      (state.allSettings || pattern) && section("Inferred values and defaults", of(false, false), pattern),
    );
    const isSame = runs.length > 1 && !all.some((it) => it.differs);
    const note = !found.length ? "No setting matches." : isSame && "These runs have the same settings.";
    fill(list, note && el("p.status", {}, note), table);
  };
  update({});
  const search = searchBox("Search settings", state.settingQuery, (settingQuery) => update({ settingQuery }));
  const everything = checkbox("Inferred values and defaults", state.allSettings, (it) => update({ allSettings: it }));
  return [el("div.toolbar", {}, search, everything), list];
}
