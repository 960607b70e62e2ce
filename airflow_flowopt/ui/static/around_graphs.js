// What goes with the graphs on either tab.

function legend(boxes, ...more) {
  const engines = [...new Set(boxes.map((box) => box.engine))];
  return html(
    "p",
    { class: "legend" },
    engines.map((name) =>
      html("span", null, html("i", { class: `engine ${classOf(name)}` }), name),
    ),
    html("span", null, "Arrow width: rows. Dashed: order only. Coloured: a move between engines."),
    more,
  );
}

// A search field for steps, which `/` reaches from anywhere. Escape clears the selection.
function finder(boxesNow, onselect) {
  const choices = html("datalist", { id: "steps" });
  const find = (matches) => boxesNow().find((box) => matches(box.label.toLowerCase()));
  const input = html("input", {
    type: "search",
    list: "steps",
    placeholder: "Find a step  ( / )",
    "aria-label": "Find a step",
    onfocus: () => {
      const labels = new Set(boxesNow().map((box) => box.label));
      fill(
        choices,
        [...labels].map((value) => html("option", { value })),
      );
    },
    onchange: () => {
      const text = input.value.trim().toLowerCase();
      const box = find((label) => label === text) ?? find((label) => label.includes(text));
      if (text && box) onselect(box);
    },
  });
  document.onkeydown = (event) => {
    if (event.key === "Escape") onselect(null);
    if (event.key !== "/" || event.target.matches("input, select")) return;
    event.preventDefault();
    input.select();
  };
  return html("span", { class: "finder" }, input, choices);
}
