"""What Airflow's plugin manager reads. Every task and command loads it, so it stays light."""

from importlib import import_module
from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

from airflow_flowopt.operators.plan_link import DAG_TAB, RUN_TAB, TASK_TAB, PlanLink
from airflow_flowopt.ui.policy import TAG

_PREFIX = "flowopt"


class _LazyApp:
    """Imports the routes, and with them the optimizer, when the first request arrives."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.concurrency import run_in_threadpool

        routes = await run_in_threadpool(import_module, "airflow_flowopt.ui.routes")
        await routes.app(scope, receive, send)


def _tab(destination: str, route: str, query: str = "") -> Any:
    return {
        "name": "Plan",
        # Relative to Airflow's page, so that it works under any base URL.
        "href": f"{_PREFIX}/dags/{{DAG_ID}}/page{query}",
        "destination": destination,
        "url_route": route,
        "applies_to": {"dag.tags.name": [TAG]},
    }


class PlanPlugin(AirflowPlugin):
    name = "flowopt"

    def __init__(self) -> None:
        self.fastapi_apps = [{"app": _LazyApp(), "url_prefix": f"/{_PREFIX}", "name": "flowopt"}]
        self.external_views = [
            _tab("dag", DAG_TAB),
            _tab("dag_run", RUN_TAB, "?run={RUN_ID}"),
            _tab("task_instance", TASK_TAB, "?run={RUN_ID}&task={TASK_ID}&map_index={MAP_INDEX}"),
        ]
        self.operator_extra_links = [PlanLink()]
