// The data that distrl put into the page: an index of numbers, and blocks of text that are unpacked on demand.

const COLORS = 10;
const CACHED_BLOCKS = 32;
const BLOCKS_AT_ONCE = 8; // in a search; the page draws between them
const report = {};
const blockCache = new Map();
const parsed = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

async function unpack(id) {
  // An element is whole once something follows it.
  if (!document.getElementById(id)?.nextSibling) await parsed;
  const element = document.getElementById(id);
  if (!element?.nextSibling) throw new Error("This file is cut short. Copy it or write it again.");
  const text = element.firstChild.data;
  const bytes = Uint8Array.fromBase64?.(text) ?? bytesOf(atob(text));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

function bytesOf(binary) {
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

async function loadReport() {
  Object.assign(report, await unpack("index"));
  report.runs.forEach((run, position) => {
    run.color = `--run-${position % COLORS}`;
    run.dashes = [[], [6, 3], [2, 3]][Math.floor(position / COLORS) % 3];
    run.curves = new Map(run.curves.map(([name, steps, values]) => [name, { steps, values }]));
    run.settings = new Map(run.settings.map(([key, value, written]) => [key, { value, written }]));
    for (const set of run.sets) {
      const isAmbiguous = run.sets.some((it) => it !== set && it.role === set.role && it.data === set.data);
      set.name = set.role + (set.data ? ` on ${set.data}` : "") + (isAmbiguous ? `, from ${set.sampler}` : "");
      set.run = run;
      set.groups = set.groups.map(groupOf);
    }
    // Training's rewards come before those of validations.
    run.sets.sort((a, b) => run.reports.includes(a.role) - run.reports.includes(b.role));
  });
}

function groupOf([step, row, prompt, completions, all, length, truncated], position) {
  const rewards = all.filter((it) => it !== null);
  const spread = rewards.length ? most(rewards) - least(rewards) : null;
  const size = all.length;
  return { position, step, row, prompt, completions, rewards, size, length, truncated, spread, mean: mean(rewards) };
}

const shownRuns = () => report.runs.filter((run) => !state.hidden.includes(run.name));

/** `kind` is "prompts" or "completions". */
async function storedItem(kind, item) {
  const block = report.starts[kind].findLastIndex((start) => start <= item);
  const id = `${kind}-${block}`;
  if (!blockCache.has(id)) blockCache.set(id, unpack(id));
  if (blockCache.size > CACHED_BLOCKS) blockCache.delete(blockCache.keys().next().value);
  return (await blockCache.get(id))[item - report.starts[kind][block]];
}

/** The numbers of the `wanted` items that pass the test. `goesOn` gets the share that is done, and can end it. */
async function searchItems(kind, wanted, test, goesOn) {
  const starts = report.starts[kind];
  const [first, last] = [least(wanted), most(wanted)];
  const blocks = [...starts.keys()].filter((it) => starts[it] <= last && (starts[it + 1] ?? Infinity) > first);
  const found = new Set();
  const search = async (block) => {
    (await unpack(`${kind}-${block}`)).forEach((item, at) => test(item) && found.add(starts[block] + at));
  };
  for (let done = 0; done < blocks.length && goesOn(done / blocks.length); done += BLOCKS_AT_ONCE) {
    await Promise.all(blocks.slice(done, done + BLOCKS_AT_ONCE).map(search));
    await nextTask();
  }
  return found;
}

/** Lets the page draw and take keys. A timer would wait 4 ms each time, and a second in a tab at the back. */
function nextTask() {
  const { port1, port2 } = new MessageChannel();
  port2.postMessage(null);
  return new Promise((resolve) => (port1.onmessage = resolve)).then(() => port1.close());
}

function searchPrompts(groups, pattern, goesOn) {
  const test = (messages) => messages.some(([, text]) => pattern.test(text));
  return searchItems("prompts", groups.map((it) => it.prompt), test, goesOn);
}

function searchCompletions(groups, pattern, goesOn) {
  const inExtra = (score) => score.extra.some(([, text]) => pattern.test(text));
  const test = (samples) => samples.some((it) => pattern.test(it.text) || it.scores.some(inExtra));
  return searchItems("completions", groups.map((it) => it.completions).filter((it) => it !== null), test, goesOn);
}

/** The set of groups that the reader looks at, or undefined if no shown run has samples. */
function chosenSet() {
  const runs = shownRuns().filter((run) => run.sets.length);
  const run = runs.find((it) => it.name === state.run) ?? runs[0];
  return run?.sets.find((it) => it.name === state.set) ?? run?.sets[0];
}

/** The highest reward that counts as a failure. Half the best one leaves out a small reward for the format alone. */
function failsAt(set) {
  if (set.failsAt === undefined) {
    const rewards = set.groups.flatMap((it) => it.rewards);
    const [low, high] = rewards.length ? [least(rewards), most(rewards)] : [0, 0];
    set.failsAt = high > 0 ? high / 2 : (low + high) / 2;
  }
  return new Map(state.failsAt).get(set.name) ?? set.failsAt;
}

function passRate(rewards, limit) {
  return rewards.length ? rewards.filter((it) => it > limit).length / rewards.length : null;
}

/** Each row of the data with its groups, and its mean reward in the earlier and the later half of them. */
function rowsOf(set) {
  set.rows ??= [...grouped(set.groups, (it) => it.row)].map(([row, groups]) => {
    const means = groups.map((it) => it.mean).filter((it) => it !== null);
    const half = Math.floor(means.length / 2);
    const change = half ? mean(means.slice(-half)) - mean(means.slice(0, half)) : null;
    const rewards = groups.flatMap((it) => it.rewards);
    return { row, id: set.run.rows[row][0], groups, rewards, mean: mean(rewards), change };
  });
  return set.rows;
}
