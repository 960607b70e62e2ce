(async () => {
  followTheme();
  const root = document.getElementById("app");
  const run = EMBEDDED ? null : parameter("run");
  // For a task that is not mapped, Airflow leaves the placeholder in the URL.
  const map_index = /^\d+$/.test(parameter("map_index")) ? parameter("map_index") : null;
  const query = { run, flow: parameter("flow"), task: parameter("task"), map_index };
  try {
    await (run ? new RunPage(root, query).follow() : showPlan(query.flow));
  } catch (error) {
    fill(root, notice("bad", error.message));
  }
})();
