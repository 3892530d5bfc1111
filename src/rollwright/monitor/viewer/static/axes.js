"use strict";
// Where an axis has its ticks, and what they say. A label is exactly the value at which its tick is drawn.

const CLOCK_INTERVALS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

/** Maps values between `low` and `high` to pixels between `from` and `to`. */
class AxisScale {
  constructor([low, high], [from, to]) {
    Object.assign(this, { low, high, from, to });
  }

  pixel(value) {
    return this.from + ((value - this.low) / (this.high - this.low)) * (this.to - this.from);
  }

  value(pixel) {
    return this.low + ((pixel - this.from) / (this.to - this.from)) * (this.high - this.low);
  }
}

/** The smallest of 1, 2 and 5 times a power of ten that is at least `least`, as that factor and the exponent. */
function roundInterval(least) {
  const exponent = Math.floor(Math.log10(least));
  const factor = [1, 2, 5].find((each) => Number(`${each}e${exponent}`) >= least * (1 - 1e-9));
  return factor ? [factor, exponent] : [1, exponent + 1];
}

/** Round values at least `least` apart, each with its label. With `enclose` the first and last lie around the range. */
function ticks(low, high, least, enclose = false) {
  const [factor, exponent] = roundInterval(least);
  const interval = Number(`${factor}e${exponent}`);
  const slack = 1e-6; // 0.3 / 0.1 is not quite 3.
  const first = enclose ? Math.floor(low / interval + slack) : Math.ceil(low / interval - slack);
  const last = enclose ? Math.ceil(high / interval - slack) : Math.floor(high / interval + slack);
  if (!Number.isSafeInteger(first * factor) || !Number.isSafeInteger(last * factor)) return [];
  const values = [];
  // Made from decimal digits, so that no rounding error builds up.
  for (let count = first; count <= last; count++) values.push(Number(`${count * factor}e${exponent}`));
  const size = Math.max(...values.map(Math.abs));
  const label = (value) => {
    if (size >= 1e-3 && size < 1e9) return withCommas(value.toFixed(Math.max(-exponent, 0)));
    return value ? value.toExponential().replace("+", "") : "0";
  };
  return values.map((value) => ({ value, label: label(value) }));
}

/** Ticks that enclose the values between `low` and `high`. */
function valueTicks(low, high, count, whole) {
  // What differs only in its last bits is constant, and is drawn as a flat line.
  if (high - low <= 1e-12 * Math.abs(high)) {
    const room = whole ? Math.max(Math.abs(high) / 10, 1) : Math.abs(high) / 10;
    [low, high] = high ? [high - room, high + room] : [0, 1];
  }
  return ticks(low, high, Math.max(high / count - low / count, whole ? 1 : Number.MIN_VALUE), true);
}

/** For seconds: "2.5 s" in the first two minutes, and after that as a clock, "1:05:30". */
function timeTicks(low, high, least) {
  const plain = ticks(Math.max(low, 0), high, least);
  if (high < 120) return plain.map(({ value, label }) => ({ value, label: `${label} s` }));
  if (least < 1) return plain.map(({ value }) => ({ value, label: clock(value, -roundInterval(least)[1]) }));
  const interval = CLOCK_INTERVALS.find((each) => each >= least) ?? Math.ceil(least / 86400) * 86400;
  const found = [];
  for (let value = Math.ceil(Math.max(low, 0) / interval) * interval; value <= high; value += interval) {
    found.push({ value, label: clock(value, 0) });
  }
  return found;
}

function clock(seconds, decimals) {
  const minutes = String(Math.floor(seconds / 60) % 60).padStart(2, "0");
  const rest = (seconds % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  return `${Math.floor(seconds / 3600)}:${minutes}:${rest}`;
}
