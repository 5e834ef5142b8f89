// The Prompts tab: a line for each row of the data, over all the steps that drew it.

const ROW_FILTERS = [
  ["fails", "Always fail", (row, limit) => passRate(row.rewards, limit) === 0],
  ["mixed", "Sometimes pass", (row, limit) => ![0, 1, null].includes(passRate(row.rewards, limit))],
  ["passes", "Always pass", (row, limit) => passRate(row.rewards, limit) === 1],
  ["worse", "Got worse", (row) => row.change < -1e-9],
  ["all", "All", () => true],
];
const MOST_BARS = 16;

/** The share of samples that pass, from the row's first step to its last. */
function passBars(row, limit) {
  const count = Math.min(row.groups.length, MOST_BARS);
  const spans = grouped(row.groups.keys(), (at) => Math.floor((at * count) / row.groups.length));
  const bars = [...spans.values()].map((span) => {
    const rate = passRate(span.flatMap((at) => row.groups[at].rewards), limit);
    const title = `From step ${whole(row.groups[span[0]].step)}: ${percent(rate)} pass`;
    const bar = el(rate === null ? "i" : rate ? "i.pass" : "i.fail", { title });
    bar.style.height = `${3 + 13 * rate}px`;
    return bar;
  });
  return el("span.bars", {}, bars);
}

function rowColumns(set) {
  const limit = failsAt(set);
  const prompt = (row) => row.groups.at(-1).prompt;
  const rate = (row) => passRate(row.rewards, limit);
  const hasIds = rowsOf(set).some((it) => it.id !== null);
  const change = "The mean reward of its later steps less that of its earlier ones";
  return [
    ...(hasIds ? [{ name: "id", value: (it) => it.id, cell: (it) => it.id }] : []),
    { name: "prompt", wide: true, value: (it) => report.previews[prompt(it)], cell: (it) => preview(prompt(it)) },
    { name: "history", title: "The share that passes, over its steps", cell: (it) => passBars(it, limit) },
    { name: "samples", value: (it) => it.rewards.length, cell: (it) => whole(it.rewards.length) },
    { name: "pass", value: rate, cell: (it) => percent(rate(it)) },
    { name: "reward", title: "The mean", value: (it) => it.mean, cell: (it) => number(it.mean, 3) },
    { name: "change", title: change, value: (it) => it.change, cell: (it) => signed(it.change) },
  ];
}

function promptsTab() {
  const set = chosenSet();
  if (!set) return noSamples();
  const [pane, status] = [el("div.scroll.detail"), el("div.status", { role: "status" })];
  const filters = el("div.segments");
  const limit = failsAt(set);
  const table = new Table(rowColumns(set), "promptSort", (row) => {
    remember({ promptChosen: row?.row ?? null });
    const group = row?.groups.findLast((it) => it.completions !== null) ?? row?.groups.at(-1);
    showGroup(pane, set, group, patternOf(state.promptQuery));
  });
  const update = async (changes) => {
    remember(changes);
    const goesOn = beginSearch(status);
    const pattern = patternOf(state.promptQuery);
    let rows = rowsOf(set);
    if (pattern) {
      const found = await searchPrompts(set.groups, pattern, goesOn);
      if (!goesOn(1)) return;
      rows = rows.filter((row) => `#${row.id}` === state.promptQuery || row.groups.some((it) => found.has(it.prompt)));
    }
    const kinds = new Map(ROW_FILTERS.map(([name, , passes]) => [name, rows.filter((row) => passes(row, limit))]));
    const buttons = ROW_FILTERS.map(([name, text]) => {
      const onclick = () => update({ promptFilter: name, promptChosen: null });
      const count = el("span.count", {}, whole(kinds.get(name).length));
      return el("button", { ariaPressed: String(name === state.promptFilter), onclick }, text, count);
    });
    fill(filters, buttons);
    const isPartial = Number(set.run.settings.get("experiment.log.samples")?.value) > 0;
    const samples = set.groups.reduce((sum, it) => sum + it.size, 0);
    const advice = isPartial && ". To log every one, set log { samples = all }";
    fill(status, `Judged by ${counted(samples, "logged sample")}`, advice);
    const none = pattern ? "No prompt of this kind matches." : "No prompt is of this kind.";
    table.show(kinds.get(state.promptFilter) ?? rows, none, (it) => it.row === state.promptChosen);
  };
  const onSearch = (promptQuery) => update({ promptQuery, promptChosen: null });
  const search = searchBox("Search prompts, or #id", state.promptQuery, onSearch);
  queueMicrotask(() => update({}));
  return [
    el("div.toolbar", {}, search, filters, setControls(set)),
    el("div.split", {}, el("div.master", {}, status, table.element), pane),
  ];
}
