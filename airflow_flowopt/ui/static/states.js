// The words for how far a step has got.

const BROKEN = ["failed", "retrying"];
const STATE_NOTES = {
  restored: "An earlier try or run did its work, so this try did not.",
  discarded: "Its output was ready, but was not published, because the task failed.",
  unknown: "Its task failed without a record of its steps. See the log.",
};

const wordFor = (state) => (state === "success" ? "done" : state);
const wordsOf = (marks) => Object.keys(marks).filter((word) => word !== "refused");
const timeOf = (run) => duration(run.seconds) + (run.query ? " shared" : "");

function markOf({ state, marks }) {
  if (!["success", "waiting", "restored"].includes(state)) return state;
  return wordsOf(marks)[0] ?? (state === "restored" ? state : null);
}

function isFarOff({ run, rows_out: expected }) {
  const [less, more] = [run.rows_out, expected].sort((a, b) => a - b);
  return run.rows_out != null && more > 1000 && more > 10 * less;
}

function statePills({ state, marks, failed_tries: tries }) {
  const earlier = tries.length > (BROKEN.includes(state) ? 1 : 0);
  return [
    pill(wordFor(state), state),
    wordsOf(marks)
      .filter((mark) => mark !== state)
      .map((mark) => [" ", pill(mark, "introduced")]),
    earlier && [" ", pill(`failed in try ${tries.join(", ")}`, "retrying")],
  ];
}

function progressOf({ run, kind, engine }, task) {
  if (task.instances > 1 && task.steps < 2 && ["airflow", "transfer"].includes(engine)) {
    return `${task.instances_done} of ${task.instances} instances done`;
  }
  if (run.state === "running" && run.progress) {
    const [done, total] = run.progress;
    return `${about(done)} of ${about(total ?? done)} inputs, ${duration(run.seconds)}`;
  }
  const rows = run.rows_out != null && `${exactly(run.rows_out)} rows`;
  const parts = [run.error, rows, run.seconds != null && duration(run.seconds)];
  const text = parts.filter(Boolean).join(", ") || kind;
  return `${run.state === "success" ? "✓ " : ""}${text}`;
}
