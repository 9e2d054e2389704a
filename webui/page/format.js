// How figures are written. One that is not known is a dash.

const known = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");

export const count = known((value) => value.toLocaleString("en"));
export const speed = known((value) => value.toFixed(value < 100 ? 1 : 0));
export const times = known((value) => `${value.toFixed(2)}×`);
export const percent = known((share) => {
  const digits = share > 0 && share < 0.095 ? 1 : 0;
  return `${(100 * share).toFixed(digits)}%`;
});
export const duration = known((ms) => {
  if (ms >= 120_000) return `${(ms / 60_000).toFixed(0)} min`;
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
});
export const bytes = known((size) => {
  if (size < 1e6) return `${Math.ceil(size / 1e3)} kB`;
  return size < 1e9 ? `${(size / 1e6).toFixed(0)} MB` : `${(size / 1e9).toFixed(1)} GB`;
});

/** From seconds since the epoch. */
export const clock = known((seconds) => new Date(1000 * seconds).toLocaleTimeString());

export function plural(number, one, many = `${one}s`) {
  return `${count(number)} ${number === 1 ? one : many}`;
}
