// The forms that ask what if, and the answer's summary. The server stores none of it.

function numberField(name, title, value, placeholder) {
  const input = html("input", { name, value, placeholder, type: "number", min: 0, step: "any" });
  return labelled(title, input);
}

const choiceField = (name, title, value, choices) =>
  labelled(title, dropdown({ name }, [["", "as it is"], ...choices], value));

// `onask` is given the fields that are filled in, and may throw an error for the form to show.
function whatIfForm(title, fields, onask) {
  const status = html("div", { "aria-live": "polite" });
  const onsubmit = async (event) => {
    event.preventDefault();
    const given = [...event.target.elements].filter((field) => field.name && field.value !== "");
    const values = given.map((f) => [f.name, f.type === "number" ? f.valueAsNumber : f.value]);
    fill(status, quiet("Planning…"));
    try {
      await onask(Object.fromEntries(values));
      fill(status);
    } catch (error) {
      fill(status, notice("bad", error.message));
    }
  };
  const submit = html("button", { type: "submit", class: "primary" }, "Plan it");
  return html(
    "form",
    { onsubmit, "aria-label": title },
    html("h3", null, title),
    fields,
    submit,
    status,
  );
}

const EFFECTS = [
  ["pure", "pure"],
  ["external", "external"],
  ["idempotent", "idempotent"],
  ["unknown", "not annotated"],
];

function stepForm(box, asked, engines, onask) {
  const now = (value) => (Number.isFinite(value) ? `now ${Number(value.toPrecision(2))}` : "");
  const isTask = box.engine === "airflow";
  const isAnnotated = isTask || EFFECTS.some(([, word]) => box.traits.includes(word));
  const changesCount = isTask || box.traits.some((word) => /^may (drop|add) rows/.test(word));
  const effects = EFFECTS.filter(([key]) => key !== (isTask ? "external" : "idempotent"));
  const fields = [
    numberField(
      "cost",
      isTask ? "Cost, seconds" : "Seconds a row",
      asked.cost,
      now(box.seconds / (box.calls || box.rows_in)),
    ),
    changesCount &&
      numberField("selectivity", "Selectivity", asked.selectivity, now(box.rows_out / box.rows_in)),
    isAnnotated && choiceField("effect", "Annotation", asked.effect, effects),
    !isTask && choiceField("engine", "Engine", asked.engine, engines),
  ];
  return whatIfForm("What if this step were otherwise?", fields, onask);
}

function flowForm(plan, asked, onask) {
  const now = (value) => (value == null ? "none" : `now ${value}`);
  const fields = [
    numberField("budget", "Budget, dollars", asked.budget, now(plan.budget)),
    numberField("deadline", "Deadline, seconds", asked.deadline, now(plan.deadline)),
  ];
  return whatIfForm("What if the flow had other limits?", fields, onask);
}

// For each label, how it differs between two plans.
function differences(before, after) {
  const [old, now] = [before, after].map((graph) => new Map(graph.boxes.map((b) => [b.label, b])));
  const marks = new Map(
    [...displaced([...old.keys()], [...now.keys()])].map((name) => [name, "moved"]),
  );
  for (const [name, box] of now) {
    if (!old.has(name)) marks.set(name, "introduced");
    else if (old.get(name).engine !== box.engine) marks.set(name, `on ${box.engine}`);
    else if (old.get(name).option !== box.option) marks.set(name, `as ${clipped(box.option, 16)}`);
  }
  for (const name of old.keys()) if (!now.has(name)) marks.set(name, "removed");
  return marks;
}

function whatIfSummary(plan, supposed, onreset) {
  const [before, after] = [plan.chosen, supposed.chosen];
  const changes = [...differences(before, after)].map(([name, mark]) => `${name} ${mark}`);
  if (before.tasks.length !== after.tasks.length)
    changes.unshift(counted(after.tasks.length, "task"));
  const more = changes.length > MOST_NAMED ? `, and ${changes.length - MOST_NAMED} more` : "";
  const line = ({ code, where, note }) =>
    html(
      "li",
      null,
      html("code", null, code),
      ` ${where}. `,
      html("span", { class: "quiet" }, note),
    );
  return notice(
    "what-if",
    button("Back to the present plan", onreset),
    html("strong", null, "What if: "),
    changes.length
      ? `${changes.slice(0, MOST_NAMED).join(", ")}${more}. `
      : "the plan stays as it is. ",
    pill("estimated"),
    ` ${priced(after.estimate)} against ${priced(before.estimate)} now. Nothing is stored.`,
    html("ul", { "aria-label": "Code that would make it so" }, supposed.code.map(line)),
  );
}
