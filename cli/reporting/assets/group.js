// One group in full: its prompt, that prompt's history over the steps, and its samples.

const LONG_TEXT = 3000;
const MOST_STEP_BUTTONS = 40;

/** A mark for each sample, or a bar where they would be too many. */
function outcomes(rewards, limit) {
  const title = rewards.map((it) => number(it, 3)).join(", ");
  if (rewards.length > 16) return el("meter", { title, value: passRate(rewards, limit) });
  const marks = rewards.toSorted((a, b) => b - a).map((it) => el(it > limit ? "i.pass" : "i.fail"));
  return el("span.outcomes", { title }, marks);
}

/** A long text starts folded, unless the search finds something in it. */
function textBlock(text, pattern, longest = LONG_TEXT) {
  if (!text) return el("div.text.muted", {}, "(empty)");
  const block = el("div.text", {}, highlighted(visible(text), pattern));
  if (text.length <= longest || pattern?.test(text)) return block;
  // The answer is at the end, so the middle is what folds.
  const start = text.slice(0, longest / 3).replace(/\s\S{0,40}$/, "");
  const end = text.slice(-longest / 3).replace(/^\S{0,40}\s/, "");
  const folded = `Show ${counted(text.length - start.length - end.length, "more character")}`;
  const button = el("button.fold", { onclick: () => fill(block, visible(text)) }, folded);
  return fill(block, visible(start), button, visible(end));
}

function fact(name, value) {
  return el("span.fact", {}, el("span.muted", {}, name), " ", value);
}

function sampleCard(sample, set, pattern) {
  const own = scoreOf(sample, set);
  const verdict = own?.reward == null ? "unscored" : own.reward > failsAt(set) ? "pass" : "fail";
  const parts = (score, prefix) => score.parts.map(([name, value]) => fact(prefix + name, number(value, 3)));
  const others = sample.scores.filter((it) => it !== own);
  const facts = [
    el(`b.reward.${verdict}`, { title: set.role }, verdict === "unscored" ? verdict : number(own.reward, 3)),
    own && parts(own, ""),
    others.map((score) => [fact(score.role, number(score.reward, 3)), parts(score, `${score.role}/`)]),
    sample.advantage !== null && fact("advantage", signed(sample.advantage)),
    sample.length !== null && el("span.fact.muted", {}, counted(sample.length, "token")),
    sample.truncated && el("span.badge", {}, "truncated"),
  ];
  const extras = sample.scores.flatMap((score) =>
    score.extra.map(([name, text]) => [
      el("dt", {}, score === own ? name : `${score.role}/${name}`),
      el("dd", {}, textBlock(text, pattern, LONG_TEXT / 3)),
    ]),
  );
  const rest = [textBlock(sample.text, pattern), extras.length > 0 && el("dl", {}, extras)];
  return el("article.sample", {}, el("div.facts", {}, facts), rest);
}

const scoreOf = (sample, set) => sample.scores.find((it) => it.role === set.role);

/** Other runs may number their rows differently, so there the prompt's text identifies it. */
function historyOf(set, group, onPick) {
  const own = set.groups.filter((it) => it.row === group.row);
  const lines = shownRuns().flatMap((run) => {
    const theirs = run.sets.find((it) => it.name === set.name)?.groups.filter((it) => it.prompt === group.prompt);
    const scored = (run === set.run ? own : (theirs ?? [])).filter((it) => it.mean !== null);
    return scored.length ? [{ run, steps: scored.map((it) => it.step), values: scored.map((it) => it.mean) }] : [];
  });
  if (own.length < 2 && lines.length < 2) return null;
  const means = [...set.groups.map((it) => it.mean ?? 0), ...lines.flatMap((it) => it.values)];
  const view = { lines, steps: [1, Math.max(lastStep(), own.at(-1).step)], marked: group.step };
  view.range = [least(means), most(means)];
  const steps = own.map((it) => it.step);
  const chart = new Chart(() => view, { onPick: (step) => onPick(own[nearest(steps, step)]) });
  const start = Math.max(0, Math.min(own.indexOf(group) - MOST_STEP_BUTTONS / 2, own.length - MOST_STEP_BUTTONS));
  const buttons = own.slice(start, start + MOST_STEP_BUTTONS).map((it) => {
    const properties = { ariaPressed: String(it === group), onclick: () => onPick(it) };
    return el("button", properties, whole(it.step), outcomes(it.rewards, failsAt(set)));
  });
  const heading = el("h3", {}, "Mean reward of this prompt, by step");
  return el("section.history", {}, heading, chart.element, el("div.steps", {}, buttons));
}

async function showGroup(pane, set, group, pattern, keepsScroll = false) {
  const request = (pane.request = {});
  if (!group) return fill(pane);
  const [messages, samples] = await Promise.all([
    storedItem("prompts", group.prompt),
    group.completions === null ? null : storedItem("completions", group.completions),
  ]);
  if (pane.request !== request) return;
  const [id, origin] = set.run.rows[group.row];
  const reward = (sample) => scoreOf(sample, set)?.reward ?? -Number.MAX_VALUE;
  const cards = samples?.toSorted((a, b) => reward(b) - reward(a)).map((it) => sampleCard(it, set, pattern));
  const scroll = keepsScroll ? pane.scrollTop : 0;
  fill(
    pane,
    el("h2", {}, id === null ? "Prompt" : `${set.data ?? "Row"} #${id}`, el("span.origin", {}, origin)),
    messages.map(([speaker, text]) =>
      el("div.message", {}, speaker && el("div.speaker", {}, speaker), textBlock(text, pattern)),
    ),
    historyOf(set, group, (other) => showGroup(pane, set, other, pattern, true)),
    el("h3", {}, `Step ${whole(group.step)}: ${counted(group.size, "sample")}, mean reward ${number(group.mean, 3)}`),
    cards ?? el("p.empty", {}, "These completions were left out for size. A higher --max-text keeps them."),
  );
  pane.scrollTop = scroll;
  redrawCharts();
  // The match may be in the last of many long samples.
  if (!keepsScroll) pane.querySelector("mark")?.scrollIntoView({ block: "nearest" });
}
