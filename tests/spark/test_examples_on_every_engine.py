"""Every example gives the same rows under each `--engine`."""

import pytest

from tests.spark.examples import NAMES, SMALL


@pytest.mark.parametrize("name", NAMES)
def test_on_postgres(agrees, name):
    assert ("on postgres)" in agrees(name, "postgres")) == (name == "peaks")


@pytest.mark.parametrize("name", NAMES)
def test_on_local_spark(agrees, spark, name):
    assert ("spark: local Spark" in agrees(name, "spark")) == bool(SMALL[name][1])
