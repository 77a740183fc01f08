export const NONE = "–";

export const count = (value) => value.toLocaleString("en-US");

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (fraction) => (fraction == null ? NONE : `${+(fraction * 100).toFixed(1)}%`);

/** With so many significant digits, but never fewer than its whole part has. */
export function number(value, digits = 5) {
  if (value == null) return NONE;
  if (typeof value === "string") return /^-?\d+$/.test(value) ? count(BigInt(value)) : value; // Or NaN, or an infinity.
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e21)) return (+value.toPrecision(digits)).toExponential();
  const whole = size >= 1 ? Math.floor(Math.log10(size)) + 1 : 0;
  return value.toLocaleString("en-US", { maximumSignificantDigits: Math.max(digits, whole) });
}

/** How many digits tell apart `rows` values from `low` to `high`, as those of a clock. */
export function digitsFor(low, high, rows) {
  if (!(high > low)) return 5;
  const needed = Math.ceil(Math.log10((Math.max(-low, high) * rows) / (high - low))) + 1;
  return Math.min(17, Math.max(5, needed));
}

/** In at most seven characters or so, for an axis. */
export function brief(value) {
  const size = Math.abs(value);
  return size >= 1e5 || (size && size < 1e-3) ? value.toExponential(1).replace("+", "") : number(value, 3);
}

export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let unit = 0;
  for (; bytes >= 999.5 && unit < units.length - 1; unit++) bytes /= 1000;
  return `${+bytes.toPrecision(3)} ${units[unit]}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const time = (iso) => (iso ? new Date(iso).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : NONE);

export const columnType = ({ dtype, shape }) => dtype + (!shape ? "[varies]" : shape.length ? `[${shape.join(", ")}]` : "");
