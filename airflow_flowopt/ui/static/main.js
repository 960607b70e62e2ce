(async () => {
  followTheme();
  const root = document.getElementById("app");
  const run = EMBEDDED ? null : parameter("run");
  const query = { run, flow: parameter("flow"), task: parameter("task"), map_index: parameter("map_index") };
  try {
    await (run ? new RunPage(root, query).follow() : showPlan(query.flow));
  } catch (error) {
    fill(root, notice("bad", error.message));
  }
})();
