"""The bundle, called as the DAG processor and workers call it."""

import json
import shutil
import sys

import pytest

from airflow_flowopt.bundles import PlannedDagBundle
from airflow_flowopt.cli.loading import load_flows
from airflow_flowopt.model.errors import FlowError
from tests.locks.measured import TWO_SOURCES, record_run

# Its output must not depend on the folder that it is loaded from.
FLOW = TWO_SOURCES.replace('Path(__file__).parent / "out.csv"', '"/nowhere/out.csv"')


@pytest.fixture
def dags(here):
    (folder := here.folder / "dags").mkdir()
    (folder / "regions.py").write_text(FLOW)
    return folder


@pytest.fixture
def bundle_on(here, dags, monkeypatch):
    def started(machine, **settings):
        monkeypatch.setenv(
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH", str(here.folder / machine)
        )
        bundle = PlannedDagBundle(**{"name": "flows", "path": str(dags), **settings})
        bundle.initialize()
        return bundle

    return started


def refreshed(bundle):
    bundle.refresh()
    return bundle.get_current_version().version


def test_a_clear_gain_alone_makes_a_new_version(dags, bundle_on):
    spec = load_flows(dags / "regions.py")[0].spec()
    (dags / "a_broken.py").write_text("# airflow_flowopt DAG\nimport os\nos._exit(3)")
    (dags / "ignored.py").write_text(f"# airflow_flowopt DAG\nopen({str(dags / 'ran')!r}, 'w')")
    (dags / ".airflowignore").write_text("ignored.py")
    first = refreshed(processor := bundle_on("processor"))
    record_run(spec, north=30, south=20)
    modules = set(sys.modules)
    second = refreshed(processor)
    assert second != first and not any(
        name.startswith("flow_") for name in sys.modules.keys() - modules
    )
    lock = json.loads((processor.path / "regions.flowopt.lock").read_text())
    assert list(lock["flows"]["regions"]["tasks"]) == ["north", "south", "write_out"]
    assert not (dags / "ran").exists() and not (dags / "regions.flowopt.lock").exists()

    for _ in range(3):
        record_run(spec, north=90, south=70)
    assert refreshed(bundle_on("another processor")) == second
    shutil.rmtree(dags)
    assert refreshed(processor) == second
    for version, locks in ((first, 0), (second, 1)):
        worker = bundle_on("worker", version=version)
        assert (worker.path / "regions.py").read_text() == FLOW
        assert len(list(worker.path.glob("*.lock"))) == locks


def test_an_unreachable_store_breaks_nothing(here, dags, bundle_on):
    (here.folder / "store").write_text("no folder")
    first = refreshed(processor := bundle_on("processor"))
    (dags / "helper.py").write_text("")
    second = refreshed(processor)
    assert second != first and (processor.path / "helper.py").exists()
    assert bundle_on("worker", version=second).path.is_dir()
    (here.folder / "store").unlink()
    assert refreshed(processor) == second
    assert bundle_on("far worker", version=second, path="/nowhere").path.is_dir()


def test_only_the_last_versions_are_kept(here, dags, bundle_on):
    processor, versions = bundle_on("processor", keep_versions=2), []
    for number in range(4):
        (dags / "helper.py").write_text(f"N = {number}")
        versions.append(refreshed(processor))
    archives = {path.stem: path for path in here.folder.glob("store/**/*.zip")}
    assert set(archives) == {p.name for p in processor.versions_dir.iterdir()} == set(versions[2:])
    with pytest.raises(FlowError, match="Only the last"):
        bundle_on("worker", version=versions[0])
    shutil.copy(archives[versions[3]], archives[versions[2]])
    with pytest.raises(FlowError, match="has been changed"):
        bundle_on("worker", version=versions[2])
    archives[versions[2]].write_bytes(archives[versions[3]].read_bytes()[:-30])
    with pytest.raises(FlowError, match="is damaged"):
        bundle_on("worker", version=versions[2])
