"use strict";
// Reading and writing numbers. Every figure on the page goes through this file, or for an axis through axes.js.

const ABSENT = "–";
const SIGNIFICANT_DIGITS = 4;

/** As JSON.parse, but an integer that a double cannot hold becomes a BigInt, and so keeps its digits. */
function parseJson(text) {
  // A reviver makes parsing several times slower, and few answers need one.
  if (!/[:,[]-?\d{16,}[,\]}]/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) => {
    const inexact = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
    return inexact ? BigInt(context.source) : value;
  });
}

// JSON.stringify would otherwise throw at a BigInt.
BigInt.prototype.toJSON = function () {
  return JSON.rawJSON(this.toString());
};

/** Text as it is, and anything else as JSON with all its digits. */
function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value ?? null, null, 2);
}

/** An integer in full, and any other number to `digits` significant digits. 0.99999 is "1.000", and 1 is "1". */
function number(value, digits = SIGNIFICANT_DIGITS) {
  if (typeof value === "bigint" || Number.isSafeInteger(value)) return withCommas(value.toString());
  if (!Number.isFinite(value)) return ABSENT;
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  // Sums leave noise in the last bits, which is not the reader's concern.
  const exact = rounded === Number(value.toPrecision(14));
  if (size < 1e-3 || size >= 1e15) return rounded.toExponential(exact ? undefined : digits - 1).replace("+", "");
  if (size >= 10 ** digits) return withCommas(value.toFixed(0));
  return withCommas(exact ? rounded.toString() : rounded.toPrecision(digits));
}

function withCommas(digits) {
  return digits.replace(/\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));
}

/** As "1 episode" or "1,024 episodes". */
function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** As "step 7" or "steps 3–7". */
function stepRange(first, last) {
  return first === last ? `step ${number(last)}` : `steps ${number(first)}–${number(last)}`;
}

/** Only none is "0%", and only all is "100%". */
function percent(share) {
  if (!Number.isFinite(share)) return ABSENT;
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return ">99%";
  return `${Math.round(100 * share)}%`;
}

/** As "45.2 ms", "2.31 s", "4 min 5 s", "3 h 12 min" or "2 d 7 h". */
function duration(seconds) {
  if (!Number.isFinite(seconds)) return ABSENT;
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995) return `${number(1000 * seconds, 3)} ms`;
  if (seconds < 119.5) return `${number(seconds, 3)} s`;
  const inTwoUnits = (count, small, perLarge, large) => {
    const whole = `${number(Math.floor(count / perLarge))} ${large}`;
    return count % perLarge ? `${whole} ${count % perLarge} ${small}` : whole;
  };
  if (seconds < 3599.5) return inTwoUnits(Math.round(seconds), "s", 60, "min");
  if (seconds < 48 * 3600) return inTwoUnits(Math.round(seconds / 60), "min", 60, "h");
  return inTwoUnits(Math.round(seconds / 3600), "h", 24, "d");
}

/** A Unix time, on the reader's clock. */
function moment(time) {
  return new Date(1000 * time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}
