// A table to sort and choose from. It makes its rows a page at a time, as the reader scrolls.

const PAGE = 100;

/**
 * A column is { name, title, value(item), cell(item), wide }. One without `value` does not sort.
 * `sortKey` is where the state keeps the order.
 */
class Table {
  constructor(columns, sortKey, onChoose) {
    Object.assign(this, { columns, sortKey, onChoose, items: [] });
    this.head = el("tr");
    this.body = el("tbody");
    this.note = el("p.empty");
    const table = el("table.choices", {}, el("thead", {}, this.head), this.body);
    this.element = el("div.scroll.list", { tabIndex: 0 }, table, this.note);
    this.element.onscroll = ({ target }) => {
      if (target.scrollHeight - target.scrollTop < 2 * target.clientHeight) this.grow(this.body.rows.length + PAGE);
    };
    this.element.onkeydown = (event) => {
      const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!move) return;
      event.preventDefault();
      this.choose(Math.max(0, Math.min(this.items.length - 1, this.chosen + move)));
    };
  }

  /** It chooses the first item that `wasChosen`, or else the first. */
  show(items, emptyNote, wasChosen = () => false) {
    const [name, direction] = state[this.sortKey];
    const { value } = this.columns.find((it) => it.name === name && it.value) ?? this.columns.find((it) => it.value);
    // Items without a value come last in either order.
    const order = ([a], [b]) => (a === null) - (b === null) || (a > b ? direction : a < b ? -direction : 0);
    this.items = items.map((it) => [value(it), it]).sort(order).map(([, it]) => it);
    fill(this.head, this.columns.map((column) => this.heading(column, () => this.show(items, emptyNote))));
    fill(this.body);
    fill(this.note, emptyNote).hidden = items.length > 0;
    this.element.scrollTop = 0;
    this.choose(Math.max(0, this.items.findIndex(wasChosen)));
  }

  heading(column, onSort) {
    const [name, direction] = state[this.sortKey];
    const isSorted = name === column.name;
    const onclick = () => {
      remember({ [this.sortKey]: [column.name, isSorted ? -direction : column.wide ? 1 : -1] });
      onSort();
    };
    const ariaSort = isSorted ? (direction > 0 ? "ascending" : "descending") : null;
    const text = column.value ? el("button", { onclick }, column.name) : column.name;
    return el(column.wide ? "th.wide" : "th", { ariaSort, title: column.title ?? "" }, text);
  }

  grow(count) {
    for (let at = this.body.rows.length; at < Math.min(count, this.items.length); at++) {
      const cells = this.columns.map((it) => el(it.wide ? "td.wide" : "td", {}, it.cell(this.items[at])));
      this.body.append(el("tr", { onclick: () => this.choose(at) }, cells));
    }
  }

  choose(position) {
    this.chosen = position;
    // Making every row up to a far one would stall the page.
    this.grow(position < Math.max(10 * PAGE, this.body.rows.length + 1) ? position + PAGE : PAGE);
    this.body.querySelector(".chosen")?.classList.remove("chosen");
    this.body.rows[position]?.classList.add("chosen");
    this.body.rows[position]?.scrollIntoView({ block: "nearest" });
    this.onChoose(this.items[position]);
  }
}
