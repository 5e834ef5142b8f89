// A line chart on a canvas. It draws only while it is in view, so a run may have hundreds of metrics.

const MARGIN = { left: 50, right: 20, top: 8, bottom: 22 };
const MOST_MARKED_POINTS = 60;
const charts = new Map(); // by element
const tooltip = document.getElementById("tooltip");
const chartSizes = new ResizeObserver((entries) => entries.forEach((it) => charts.get(it.target)?.draw()));
const chartsInView = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      const chart = charts.get(target);
      if (chart && (chart.inView = isIntersecting)) chart.draw();
    }
  },
  { rootMargin: "200px" },
);

function redrawCharts() {
  for (const [element, chart] of charts) {
    if (element.isConnected) chart.draw();
    else {
      charts.delete(element);
      chartSizes.unobserve(element);
      chartsInView.unobserve(element);
    }
  }
}

function paintLine(pen, points, lineWidth) {
  Object.assign(pen, { lineWidth, lineJoin: "bevel" });
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.stroke();
}

/** Bars are far quicker to draw than a line that crosses itself in every pixel. */
function paintNoise(pen, points) {
  for (const [[x, a], [, b]] of extremes(points)) pen.fillRect(Math.floor(x), Math.min(a, b), 1, Math.abs(a - b));
}

function paintMarks(pen, points) {
  pen.beginPath();
  for (const [x, y] of points) {
    pen.moveTo(x, y);
    pen.arc(x, y, 2.5, 0, 2 * Math.PI);
  }
  pen.fill();
}

/**
 * `describe()` gives { lines, steps: [from, to], log, outliers, range, marked }, where a line is
 * { run, steps, values, smooth }. `onPick(step)` follows a click, and `onZoom(from, to)` a drag.
 */
class Chart {
  constructor(describe, { onPick, onZoom }) {
    Object.assign(this, { describe, onPick, onZoom, dragStart: null });
    this.canvas = el("canvas");
    this.cursor = el("div.cursor", { hidden: true });
    this.element = el("div.chart", {}, this.canvas, this.cursor);
    this.element.onpointerdown = (event) => event.button === 0 && this.press(event);
    this.element.onpointermove = (event) => this.hover(event);
    this.element.onpointerup = (event) => this.release(event);
    this.element.onpointerleave = () => this.leave();
    charts.set(this.element, this);
    chartSizes.observe(this.element);
    chartsInView.observe(this.element);
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.element;
    if (!this.inView || !width) return;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(this.element);
    const color = (name) => style.getPropertyValue(name);
    const view = (this.view = this.describe());
    const [from, to] = view.steps[0] < view.steps[1] ? view.steps : [view.steps[0] - 1, view.steps[0] + 1];
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    this.x = (step) => MARGIN.left + ((step - from) / (to - from)) * (right - MARGIN.left);
    this.stepAt = (x) => Math.max(from, Math.min(to, from + ((x - MARGIN.left) / (right - MARGIN.left)) * (to - from)));
    this.shows = (step) => step >= from && step <= to;

    const scaled = view.log ? Math.log10 : (it) => it;
    const ranges = view.lines.flatMap(({ steps, values, smooth }) => {
      const shown = (all) => all?.filter((_, i) => this.shows(steps[i])).map(scaled).filter(Number.isFinite);
      return valueRange(shown(values), shown(smooth), view.outliers || isSparse(steps));
    });
    pen.font = `11px ${style.fontFamily}`;
    pen.fillStyle = color("--muted");
    if (!ranges.length) {
      pen.textAlign = "center";
      return pen.fillText(view.log ? "No values above 0" : "No values in these steps", width / 2, height / 2);
    }
    const [low, high] = padded(view.range ?? [least(ranges), most(ranges)]);
    const y = (value) => bottom - ((scaled(value) - low) / (high - low)) * (bottom - MARGIN.top);

    const count = Math.max(2, height / 36);
    const levels = !view.log
      ? ticks([low, high], count)
      : high - low > 2
        ? ticks([low, high], count, 1).map((it) => 10 ** it)
        : ticks([10 ** low, 10 ** high], count).filter((it) => it > 0);
    Object.assign(pen, { textAlign: "right", textBaseline: "middle" });
    tickLabels(levels).forEach((label, i) => {
      pen.fillStyle = color("--grid");
      pen.fillRect(MARGIN.left, Math.round(y(levels[i])), right - MARGIN.left, 1);
      pen.fillStyle = color("--muted");
      pen.fillText(label, MARGIN.left - 6, y(levels[i]));
    });
    pen.textAlign = "center";
    const steps = ticks([from, to], width / 90, 1);
    tickLabels(steps).forEach((label, i) => pen.fillText(label, this.x(steps[i]), bottom + 12));
    if (view.marked != null) pen.fillRect(Math.round(this.x(view.marked)), MARGIN.top, 1, bottom - MARGIN.top);

    pen.beginPath();
    pen.rect(MARGIN.left - 4, MARGIN.top, right - MARGIN.left + 8, bottom - MARGIN.top);
    pen.clip();
    const paint = (line, values, isFaint) => {
      const [first, last] = [Math.max(0, nearest(line.steps, from) - 1), nearest(line.steps, to) + 2];
      const points = line.steps
        .slice(first, last)
        .map((step, i) => [this.x(step), y(values[first + i])])
        .filter(([, it]) => Number.isFinite(it));
      pen.strokeStyle = pen.fillStyle = color(line.run.color);
      pen.globalAlpha = isFaint ? 0.15 : 1;
      pen.setLineDash(line.run.dashes);
      if (points.length > 2 * width && isFaint) paintNoise(pen, points);
      else paintLine(pen, points.length > 2 * width ? extremes(points).flat() : points, isFaint ? 1 : 1.6);
      if (!line.smooth && points.length <= MOST_MARKED_POINTS) paintMarks(pen, points);
    };
    for (const line of view.lines) if (line.smooth) paint(line, line.values, true);
    for (const line of view.lines) paint(line, line.smooth ?? line.values, false);
  }

  pointedStep(event) {
    return this.stepAt(event.clientX - this.element.getBoundingClientRect().left);
  }

  /** Each line's point that is closest to the pointer, and the closest step of them all. */
  pointsNear(event) {
    const pointed = this.pointedStep(event);
    const points = this.view.lines.map((line) => {
      const at = nearest(line.steps, pointed);
      return { run: line.run, step: line.steps[at], value: line.values[at], smooth: line.smooth?.[at] };
    });
    const closest = points.reduce((a, b) => (Math.abs(b.step - pointed) < Math.abs(a.step - pointed) ? b : a));
    return { points, step: closest.step };
  }

  showCursor(from, to = from) {
    this.cursor.hidden = from === null || !this.shows(from);
    this.cursor.style.left = `${this.x(Math.min(from, to))}px`;
    this.cursor.style.width = `${Math.abs(this.x(to) - this.x(from))}px`;
  }

  press(event) {
    if (!this.view?.lines.length) return;
    this.dragStart = this.pointedStep(event);
    this.element.setPointerCapture(event.pointerId);
  }

  hover(event) {
    if (!this.view?.lines.length) return;
    const { points, step } = this.pointsNear(event);
    const range = this.dragStart !== null && this.onZoom ? [this.dragStart, this.pointedStep(event)] : [step];
    for (const chart of charts.values()) if (chart.inView && chart.view) chart.showCursor(...range);
    const rows = points
      .sort((a, b) => (b.smooth ?? b.value) - (a.smooth ?? a.value))
      .map((it) => [
        el("span", {}, swatch(it.run), it.run.name),
        el("b", {}, number(it.value)),
        el("span.muted", {}, it.smooth != null && `smoothed ${number(it.smooth)}`),
        el("span.muted", {}, it.step !== step && `at step ${whole(it.step)}`),
      ]);
    fill(tooltip, el("div.muted", {}, `Step ${whole(step)}`), el("div.values", {}, rows)).hidden = false;
    const fits = event.clientX + tooltip.offsetWidth + 32 < innerWidth;
    tooltip.style.left = `${Math.max(0, event.clientX + (fits ? 16 : -16 - tooltip.offsetWidth))}px`;
    tooltip.style.top = `${Math.max(0, Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 8))}px`;
  }

  release(event) {
    if (this.dragStart === null) return;
    const [from, to] = [this.dragStart, this.pointedStep(event)].sort((a, b) => a - b);
    this.leave();
    if (this.x(to) - this.x(from) < 5) this.onPick(this.pointsNear(event).step);
    else this.onZoom?.(Math.floor(from), Math.ceil(to));
  }

  leave() {
    this.dragStart = null;
    tooltip.hidden = true;
    for (const chart of charts.values()) chart.cursor.hidden = true;
  }
}
