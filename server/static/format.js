// Numbers, sizes and times as people read them.

const PLAIN = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, signDisplay: "negative" });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
const MOMENT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "2-digit",
});
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const count = (value) => WHOLE.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Number((100 * share).toFixed(1))}%`;
export const moment = (seconds) => MOMENT.format(1000 * seconds);

export function number(value) {
  const size = Math.abs(value);
  if (size > 0 && size < 0.001) return Number(value.toPrecision(3)).toExponential();
  return size < 1000 ? PLAIN.format(value) : count(value);
}

/** For an axis, where there is little room and neighbours may differ only in a late digit. */
export const tick = (value) => (Math.abs(value) < 0.001 ? number(value) : SHORT.format(value));

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), SIZE_UNITS.length - 1);
  return `${number(bytes / 1024 ** power)} ${SIZE_UNITS[power]}`;
}

export function duration(seconds) {
  if (seconds < 90) return `${seconds < 10 ? Number(seconds.toPrecision(2)) : Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${number(minutes / 60 / 24)} days`;
}

export function fromNow(seconds) {
  const wait = seconds - Date.now() / 1000;
  return wait < 1 ? "now" : `in about ${duration(wait)}`;
}
