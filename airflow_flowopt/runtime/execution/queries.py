"""The `flow.sql` queries that cannot be merged into a query of ours."""

from airflow_flowopt.engines.duckdb.session import Session
from airflow_flowopt.engines.duckdb.translation import Translation
from airflow_flowopt.model.operations import Query
from airflow_flowopt.model.sql import facts
from airflow_flowopt.runtime.execution.relation import Relation
from airflow_flowopt.runtime.host import Host
from airflow_flowopt.runtime.program import Program


def runs_alone(query: Query) -> bool:
    # DuckDB makes several statements of a pivot.
    return facts(query.sql).pivots


def needs_ready_inputs(query: Query) -> bool:
    """Each use of an input must see the same rows."""
    uses = facts(query.sql).tables
    return runs_alone(query) or any(uses.count(name.lower()) > 1 for name in query.tables)


def run_query(translation: Translation, program: Program, session: Session, host: Host) -> Relation:
    session.rows(f"CREATE OR REPLACE TABLE pivoted AS {translation.authors_query()}")
    return Relation.of(session.save("SELECT * FROM pivoted"))
