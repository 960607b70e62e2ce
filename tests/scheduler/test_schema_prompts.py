"""A schema change under the real scheduler: in the Plan tab, and as a question to a person."""

import pyarrow.parquet as pq
from playwright.sync_api import expect

from benchmarks.harness.browser import PATIENCE_MS, log_in, new_page
from tests.servers.chromium import browser  # noqa: F401

TASK = "write_doubled_numbers"
MARKUP = "<img src=x onerror=top.broken=1>"


def test_a_task_waits_for_a_person_and_goes_on_with_their_repair(airflow, browser, start, tmp_path):  # noqa: F811
    def doubled():
        return pq.read_table(tmp_path / "doubled_numbers.parquet")["twice"].to_pylist()

    def question_of(run):
        run.wait_for_task(TASK, "awaiting_input")
        return f"/dags/changing_asks/dagRuns/{run.run_id}/taskInstances/{TASK}/-1/hitlDetails"

    def answer(run, option):
        url = f"/api/v2{question_of(run)}"
        airflow.http.patch(url, json={"chosen_options": [option]}).raise_for_status()
        return run

    (tmp_path / "numbers.csv").write_text(f"n,{MARKUP}\n1,a\n")
    start("changing_asks").wait()
    (tmp_path / "numbers.csv").write_text(f"number,{MARKUP}\n4,a\n")
    refused, run = start("changing_asks"), start("changing_asks")
    answer(refused, "Stop").wait("failed")
    question = airflow.get(question_of(run))
    assert question["options"] == ["Repair 1", "Repair 2", "Stop"]
    assert "**Repair 1**: read \\'number\\' as \\'n\\'" in question["body"]
    assert doubled() == [2]

    airflow.wait_for_dag("changing_sums")
    page = new_page(browser, airflow)
    log_in(page, airflow)
    page.goto("/flowopt/dags/changing_asks/page")
    expect(page.get_by_role("alert")).to_contain_text("flowopt accept", timeout=PATIENCE_MS)
    card = page.get_by_role("region", name="Column lineage")
    expect(card.get_by_role("row").nth(1)).to_contain_text("total.csv (total)")
    expect(card.get_by_role("row").nth(2)).to_contain_text(MARKUP)
    card.get_by_label("Column").fill("n")
    card.get_by_role("button", name="Show the impact").click()
    expect(card).to_contain_text("changing_asks would fail", timeout=PATIENCE_MS)
    assert page.evaluate("window.broken") is None

    answer(run, "Repair 1").wait()
    assert doubled() == [8]
    assert "admin accepted: read 'number' as 'n'" in run.log()
