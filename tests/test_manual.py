"""The README's and the manual's whole flows run, and the manual lists every rule."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_flowopt.cli.main import main
from airflow_flowopt.optimizer.shaping import RULE_NAMES

ROOT = Path(__file__).parent.parent


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_flow_runs(here):
    (here.folder / "data/posts").mkdir(parents=True)
    (here.folder / "data/products.csv").write_text("product_id,name\n1,kettle\n")
    posts = "product_id,text\n1,broken lid\n1,fine\n2,broken\n"
    (here.folder / "data/posts/2026-01-01.csv").write_text(posts)
    main(["run", here.file(examples("README.md")[0]), "--date", "2026-01-01"])
    report = pq.read_table(here.folder / "out/2026-01-01.parquet")
    assert report.to_pylist() == [{"name": "kettle", "complaints": 1}]


@pytest.mark.parametrize("source", examples("docs/flows.md"), ids=["operators", "group"])
def test_the_flows_of_the_manual_run(here, source):
    (here.folder / "in.csv").write_text("n\n1\n1\n")
    main(["run", here.file(source)])
    assert (here.folder / "out.csv").read_text() == "n\n1\n"


def test_the_manual_lists_the_rules_that_there_are():
    table = (ROOT / "docs/optimizer.md").read_text().split("## Rules")[1].split("##")[0]
    names = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(names))) == set(RULE_NAMES)
