// Elements. Every string becomes a text node, so nothing from a flow is ever markup.

function withContent(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const html = (tag, attributes, ...children) =>
  withContent(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  withContent(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fill = (element, ...children) => element.replaceChildren(...present(children));

const classOf = (word) => word.replace(/\W+/g, "-");
const quiet = (...children) => html("p", { class: "quiet" }, children);
const pill = (word, kind = word) => html("span", { class: `pill ${classOf(kind)}` }, word);
const button = (text, onclick, more) => html("button", { type: "button", onclick, ...more }, text);
const notice = (kind, ...children) =>
  html("div", { class: `notice ${kind}`, role: kind === "bad" ? "alert" : "status" }, children);
const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", null, title), children);
const failureCard = (title) => (error) => card(title, quiet(error.message));
const stepButton = (text, onclick) => button(text, onclick, { class: "step" });
const labelled = (title, input) => html("label", null, html("span", null, title), input);

// A choice is a value, or a value and its text.
function dropdown(attributes, choices, chosen) {
  const option = (choice) => {
    const [value, text = value] = [choice].flat();
    return html("option", { value, selected: String(value) === String(chosen) }, text);
  };
  return html("select", attributes, choices.map(option));
}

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
