"""One PostgreSQL cluster for a whole test run, and a new database for each test that asks."""

import pytest

from tests.servers import unavailable

# Neither UTC, the usual intervals nor byte order: nothing may count on a server's defaults.
UNUSUAL = {"timezone": "Pacific/Chatham", "intervalstyle": "sql_standard"}
LINGUISTIC = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-US'"


@pytest.fixture(scope="session")
def postgres_cluster():
    """The superuser's way into the cluster, as a `benchmarks.harness.postgres.Database`."""
    from contextlib import ExitStack

    from benchmarks.harness.postgres import FOR_TESTS, NoPostgres, running_postgres

    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(running_postgres({**FOR_TESTS, **UNUSUAL}))
        except NoPostgres as error:
            unavailable(str(error))
        yield cluster


@pytest.fixture(scope="session")
def postgres_shared(postgres_cluster):
    """The database behind `postgres`. Making one costs more than most tests do."""
    return postgres_cluster.new_database(LINGUISTIC)


@pytest.fixture
def postgres(postgres_shared, monkeypatch):
    """An empty database, which is also the Airflow connection `db`."""
    postgres_shared.execute(
        "DO $$ DECLARE found text; BEGIN FOR found IN SELECT nspname FROM pg_namespace "
        "WHERE nspname !~ '^(pg_|information_schema$)' "
        "LOOP EXECUTE format('DROP SCHEMA %I CASCADE', found); END LOOP; END $$; "
        "CREATE SCHEMA public; GRANT USAGE ON SCHEMA public TO PUBLIC"
    )
    monkeypatch.setenv("AIRFLOW_CONN_DB", postgres_shared.url)
    return postgres_shared
