export const NONE = "–";

export const count = (value) => value.toLocaleString("en-US");

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (fraction) => (fraction == null ? NONE : `${+(fraction * 100).toFixed(1)}%`);

export function number(value) {
  if (value == null) return NONE;
  if (typeof value === "string") return value; // NaN and the infinities.
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e13)) return value.toExponential(1);
  return value.toLocaleString("en-US", size >= 1000 ? { maximumFractionDigits: 1 } : { maximumSignificantDigits: 4 });
}

/** In at most seven characters or so, for an axis. */
export const brief = (value) => (Math.abs(value) >= 1e5 ? value.toExponential(1).replace("+", "") : number(value && +value.toPrecision(3)));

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
