// One axis: from values to pixels and back, and the round values to mark on it.

const MARGIN = 0.04;

const sixDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 6 });

export class Scale {
  // `axis` is { title, log, percent, whole, marks, include, tight }. `ends` are values, and `pixels` their places.
  constructor(axis, ends, pixels) {
    Object.assign(this, { axis, ends, pixels });
    [this.low, this.high] = axis.log ? ends.map(Math.log10) : ends;
  }

  place(value) {
    const share = ((this.axis.log ? Math.log10(value) : value) - this.low) / (this.high - this.low);
    return this.pixels[0] + share * (this.pixels[1] - this.pixels[0]);
  }

  valueAt(pixel) {
    const along = this.low + ((this.high - this.low) * (pixel - this.pixels[0])) / (this.pixels[1] - this.pixels[0]);
    return this.axis.log ? 10 ** along : along;
  }

  // Pairs of a value and its label, at least about `spacing` pixels apart.
  ticks(spacing) {
    const inView = (value) => value >= this.ends[0] && value <= this.ends[1];
    if (this.axis.marks) return this.axis.marks.filter(([value]) => inView(value));
    const count = Math.max(Math.abs(this.pixels[1] - this.pixels[0]) / spacing, 2);
    const spansDecades = this.axis.log && this.high - this.low >= 1;
    const values = spansDecades ? roundPowers(this.low, this.high, count) : roundValues(...this.ends, count, this.axis.whole);
    return values.filter(inView).map((value) => [value, show(value, this.axis, 6)]);
  }
}

// The API spells non-finite numbers as strings.
export function canPlace(value, axis) {
  return typeof value === "number" && (!axis.log || value > 0);
}

// The ends of an axis that has room for all these lists of values.
export function endsFor(lists, axis) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of [...lists, axis.include ?? [], axis.marks?.map(([value]) => value) ?? []]) {
    for (const value of list) if (canPlace(value, axis)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (low > high) return axis.log ? [1, 10] : [0, 1];
  if (axis.log) [low, high] = [low, high].map(Math.log10);
  const margin = low === high ? Math.abs(low) / 10 || 0.5 : axis.tight ? 0 : MARGIN * (high - low);
  return [low - margin, high + margin].map((end) => (axis.log ? 10 ** end : end));
}

export function show(value, axis = {}, digits = 4) {
  if (typeof value !== "number") return value;
  const mark = axis.marks?.find(([at]) => at === value);
  if (mark) return mark[1];
  if (axis.whole) return Math.round(value).toLocaleString("en");
  const rounded = +(axis.percent ? 100 * value : value).toPrecision(digits);
  const isExtreme = rounded && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e9);
  return (isExtreme ? rounded.toExponential().replace("+", "") : sixDigits.format(rounded)) + (axis.percent ? "%" : "");
}

function roundValues(low, high, count, whole) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((multiple) => 1.3 * multiple * power >= rough) * power, whole ? 1 : 0);
  return between(Math.ceil(low / step), Math.floor(high / step)).map((index) => index * step);
}

function roundPowers(low, high, count) {
  const multiples = count >= 3 * (high - low) ? [1, 2, 5] : count >= 2 * (high - low) || high - low < 2 ? [1, 3] : [1];
  const stride = Math.ceil((high - low) / count);
  return between(Math.floor(low), Math.ceil(high))
    .filter((exponent) => exponent % stride === 0)
    .flatMap((exponent) => multiples.map((multiple) => Number(`${multiple}e${exponent}`)));
}

function between(first, last) {
  return Array.from({ length: last - first + 1 }, (_, index) => first + index);
}
