"""The store, for those who need it outside any run."""

from collections.abc import Callable

from airflow.sdk import DAG

from airflow_flowopt.costs.statistics import Knowledge
from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.fingerprints import digest
from airflow_flowopt.operators import settings
from airflow_flowopt.operators.host import AirflowHost
from airflow_flowopt.runtime.history import History
from airflow_flowopt.runtime.store import Store


def configured_store() -> Store:
    # Finding a location renders no template, so any DAG and date will do.
    return Store(AirflowHost(DAG("flowopt"), {"ds": ""}).location(settings.store_url()))


def statistics_stamp() -> str | None:
    """Changes with every run of any flow. None if there are no statistics to be had."""
    try:
        folder = configured_store() / "statistics"
        runs = [(folder / flow / "runs").names() for flow in folder.names()]
    except FlowError:
        return None
    return digest(runs) if runs else None


def knowledge_at_hand(flow_id: str, log: Callable[[str], None]) -> Knowledge:
    try:
        return History(configured_store(), flow_id, log).knowledge()
    except FlowError as error:
        log(f"Statistics are left out. {error}")
        return Knowledge()
