import duckdb
import pytest


@pytest.fixture
def connection():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET parquet_can_have_nan = true")
        yield connection
