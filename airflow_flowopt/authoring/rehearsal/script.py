"""A copy of a flow whose parts can be swapped, while names and implied order stay as written."""

from collections.abc import Callable, Mapping

from airflow_flowopt.authoring.drafts import Draft
from airflow_flowopt.authoring.flow import Flow
from airflow_flowopt.authoring.menus import rehearsed
from airflow_flowopt.authoring.rehearsal.foreign_tasks import stand_in
from airflow_flowopt.authoring.rehearsal.stand_in_tables import with_writes_seen
from airflow_flowopt.model.flow import FlowSpec


class Script(Flow):
    def __init__(self, flow: Flow) -> None:
        vars(self).update(vars(flow))
        written, self.names = flow.assembled()
        self.written = with_writes_seen(rehearsed(written))
        self.snapshot: Callable[[str], str | None] = lambda conn_id: None
        """What all its runs see of a connection's database, if not the latest rows."""
        self.played = self.written
        """What runs."""
        self.implementations = dict(flow.implementations)
        self.recipes = {key: stand_in(recipe) for key, recipe in flow.recipes.items()}

    def assembled(self) -> tuple[FlowSpec, Mapping[Draft, str]]:
        return self.played, self.names
