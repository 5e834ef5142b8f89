// The arithmetic of a chart: smoothing, ranges and ticks.

/** The position of the step that is closest. */
function nearest(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

/** As a validation is: most steps have no value. */
function isSparse(steps) {
  return steps.length < 2 || (steps.at(-1) - steps[0]) / (steps.length - 1) >= 1.5;
}

/** The mean of the last `window` points, as in `distrl plot`. */
function smoothed(values, window) {
  // A running sum would keep the rounding error of a spike long after it.
  return values.map((_, end) => {
    const start = Math.max(0, end - window + 1);
    let sum = 0;
    for (let i = start; i <= end; i++) sum += values[i];
    return sum / (end - start + 1);
  });
}

/** The highest and the lowest point in each column of pixels, in their order. */
function extremes(points) {
  return [...grouped(points, ([x]) => Math.floor(x)).values()].map((column) => {
    const top = column.reduce((a, b) => (b[1] < a[1] ? b : a));
    const bottom = column.reduce((a, b) => (b[1] > a[1] ? b : a));
    return top[0] < bottom[0] ? [top, bottom] : [bottom, top];
  });
}

/** Without `outliers`, neither a few spikes nor the noise around a smoothed line set the scale. */
function valueRange(values, smooth, outliers) {
  if (!values.length) return [];
  const sorted = Float64Array.from(values).sort();
  const cut = Math.floor(sorted.length * 0.02);
  const [bottom, top] = [sorted[cut], sorted.at(-1 - cut)];
  if (outliers || bottom === top) return [sorted[0], sorted.at(-1)];
  const low = sorted.find((it) => it >= bottom - (top - bottom));
  const high = sorted.findLast((it) => it <= top + (top - bottom));
  if (!smooth?.length) return [low, high];
  return [Math.min(bottom, Math.max(low, least(smooth))), Math.max(top, Math.min(high, most(smooth)))];
}

function padded([low, high]) {
  const margin = high - low > Math.abs(high) * 1e-9 ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
  return [low - margin, high + margin];
}

/** About `count` round numbers, at least `finest` apart. */
function ticks([low, high], count, finest = 0) {
  const rough = Math.max((high - low) / count, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((it) => it * power >= rough * 0.8);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

/** The fewest digits that tell the ticks apart. */
function tickLabels(values) {
  const label = (value, digits) => {
    const [size, unit] = [[1e9, "G"], [1e6, "M"], [1e4, "k"]].find(([it]) => Math.abs(value) >= it) ?? [];
    return unit ? number(value / (unit === "k" ? 1e3 : size), digits) + unit : number(value, digits);
  };
  const digits = [3, 4, 6].find((it) => new Set(values.map((value) => label(value, it))).size === values.length);
  return values.map((value) => label(value, digits ?? 8));
}
