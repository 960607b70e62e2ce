// Elements and figures. Every string becomes a text node, so nothing from a flow is ever markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fill = (element, ...children) => element.replaceChildren(...present(children));

const classOf = (word) => word.replace(/\W+/g, "-");
const quiet = (...children) => html("p", { class: "quiet" }, children);
const pill = (word, kind = word) => html("span", { class: `pill ${classOf(kind)}` }, word);
const button = (text, onclick, more) => html("button", { type: "button", onclick, ...more }, text);
const notice = (kind, ...children) =>
  html("div", { class: `notice ${kind}`, role: kind === "bad" ? "alert" : "status" }, children);
const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", null, title), children);

function table(headings, rows) {
  const cell = (tag) => (content, column) =>
    html(tag, { class: headings[column].startsWith("#") && "number" }, content);
  const titles = headings.map((heading) => heading.replace(/^#/, ""));
  return html(
    "table",
    null,
    html("thead", null, html("tr", null, titles.map(cell("th")))),
    html(
      "tbody",
      null,
      rows.map((row) => html("tr", null, row.map(cell("td")))),
    ),
  );
}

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
  const runs = [];
  for (const item of shared) {
    const earlier = runs.filter((run) => place.get(run.item) < place.get(item));
    const last = earlier.reduce((a, b) => (b.length > (a?.length ?? 0) ? b : a), null);
    runs.push({ item, last, length: (last?.length ?? 0) + 1 });
  }
  const moved = new Set(shared);
  let run = runs.reduce((a, b) => (b.length > (a?.length ?? 0) ? b : a), null);
  for (; run; run = run.last) moved.delete(run.item);
  return moved;
}
