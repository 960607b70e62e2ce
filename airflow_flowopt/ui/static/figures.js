// Numbers and differences, as a reader wants them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SIGNIFICANT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const UNKNOWN = "–";

const about = (count) => COMPACT.format(Math.round(count));
const exactly = (count) => (count == null ? UNKNOWN : WHOLE.format(count));
const money = (dollars) => `$${SIGNIFICANT.format(dollars)}`;
const counted = (count, noun) => `${exactly(count)} ${noun}${count === 1 ? "" : "s"}`;
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return seconds < 7200
    ? `${(seconds / 60).toFixed(1)} min`
    : `${COMPACT.format(seconds / 3600)} h`;
}

function compared(before, after) {
  const share = Math.round(Math.abs(1 - after / before) * 100);
  if (!before || !share) return "about the same";
  return after < before ? `${Math.min(share, 99)}% less` : `${exactly(share)}% more`;
}

const priced = ({ seconds, dollars }) =>
  duration(seconds) + (dollars ? ` and ${money(dollars)}` : "");

// The items that have changed place: all but a longest run that has kept its order.
function displaced(before, after) {
  const place = new Map(before.map((item, index) => [item, index]));
  const shared = after.filter((item) => place.has(item));
  const longest = (runs) => runs.reduce((a, b) => (b.length > (a?.length ?? 0) ? b : a), null);
  const runs = [];
  for (const item of shared) {
    const last = longest(runs.filter((run) => place.get(run.item) < place.get(item)));
    runs.push({ item, last, length: (last?.length ?? 0) + 1 });
  }
  const moved = new Set(shared);
  for (let run = longest(runs); run; run = run.last) moved.delete(run.item);
  return moved;
}
