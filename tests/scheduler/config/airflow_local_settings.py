"""What the tests' Airflow has beyond a plain one."""

import os
from pathlib import Path

from airflow.dag_processing.bundles.base import BaseDagBundle


def dag_policy(dag):
    from airflow.sdk.definitions.timetables.simple import NullTimetable

    if isinstance(dag.schedule, str) and dag.schedule.startswith("@"):  # The examples.
        dag.timetable = NullTimetable()


class ReleasedBundle(BaseDagBundle):
    """The folder released/, as a bundle with one version."""

    supports_versioning = True

    @property
    def path(self):
        return Path(os.environ["AIRFLOW_HOME"], "released")

    def get_current_version(self):
        return "1"

    def refresh(self):
        pass
