// Elements and the text of numbers. Nothing in this page parses a string as HTML, so a run's text stays text.

/** `el("td.number", { title }, child, ...)`. Children that are null or false are left out. */
function el(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  return fill(element, ...children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

function swatch(run) {
  const element = el("span.swatch");
  element.style.background = `var(${run.color})`;
  return element;
}

function labelled(text, control, title = "") {
  return el("label", { title }, text, control);
}

/** `options` are [value, text] pairs. */
function dropdown(options, value, change) {
  const items = options.map(([it, text]) => el("option", { value: it, selected: it === value }, text));
  return el("select", { onchange: (event) => change(event.target.value) }, items);
}

function checkbox(text, checked, change) {
  return el("label", {}, el("input", { type: "checkbox", checked, onchange: (it) => change(it.target.checked) }), text);
}

function searchBox(placeholder, value, change) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && change(target.value), 150);
  };
  return el("input", { type: "search", placeholder, ariaLabel: placeholder, value, oninput, spellcheck: false });
}

/** An empty box gives null. */
function numberBox(value, placeholder, change) {
  const onchange = ({ target }) => change(target.value === "" ? null : target.valueAsNumber);
  return el("input", { type: "number", step: "any", value: value ?? "", placeholder, onchange });
}

/** Text is matched literally and in any case, and `/text/` as a regular expression. Null for no query. */
function patternOf(query) {
  if (/^\/.+\/$/.test(query)) {
    try {
      return new RegExp(query.slice(1, -1), "im");
    } catch {
      // A model's text can look like a broken expression, so it is then searched as it stands.
    }
  }
  return query ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i") : null;
}

function highlighted(text, pattern) {
  if (!pattern) return text;
  const pieces = [];
  let end = 0;
  for (const found of text.matchAll(new RegExp(pattern, `${pattern.flags}g`))) {
    if (!found[0]) continue;
    pieces.push(text.slice(end, found.index), el("mark", {}, found[0]));
    end = found.index + found[0].length;
    if (pieces.length > 2000) break;
  }
  return [...pieces, text.slice(end)];
}

/** A browser draws nothing for most control characters, and a young model samples many. */
function visible(text) {
  return text.replace(/[\0-\x08\x0b-\x1f]/g, (it) => String.fromCharCode(0x2400 + it.charCodeAt(0)));
}

function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return Number(value.toExponential(digits - 1)).toExponential();
  return size >= 10 ** (digits - 1) ? whole(value) : String(Number(value.toPrecision(digits)));
}

const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en-US"));
const signed = (value) => (value > 0 ? "+" : "") + number(value, 3);
const percent = (share) => (share == null ? "–" : `${share > 0 && share < 0.01 ? "<1" : Math.floor(share * 100)}%`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const mean = (values) => (values.length ? values.reduce((sum, it) => sum + it, 0) / values.length : null);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}
