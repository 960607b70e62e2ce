"""Policies at each level, the repairs on offer, cases and rules."""

import re

import pyarrow as pa
import pytest

from airflow_flowopt.cli.main import main
from airflow_flowopt.model.errors import FlowError


def summing(here, files, name="in", **settings):
    flow = here.flow(**settings)
    files.read(flow, name).aggregate(total="sum(amount)::BIGINT").write("out.parquet")
    return flow


def test_a_columns_policy_comes_before_its_sources_and_that_before_the_flows(here, csvs, stop):
    flow = here.flow(on_schema_change="block")
    rows = csvs.read(flow, "in").on_schema_change("propagate", columns={"Price": "block"})
    rows.write("out.parquet")
    csvs.put("in", price=[1], size=[1])
    here.run(flow)
    csvs.put("in", price=[1], size=[1.5], more=[2])
    here.run(flow)
    assert here.rows() == [(1, 1.5, 2)]
    csvs.put("in", price=[1.5], size=[1.5], more=[2])
    assert "its policy is block" in stop(flow).text


def test_an_ignored_source_has_no_snapshot(here, csvs):
    flow = here.flow(on_schema_change="ignore")
    csvs.read(flow, "in").write("out.parquet")
    for value in ("x", 1):
        csvs.put("in", a=[value])
        here.run(flow)
        assert here.rows() == [(value,)]
    assert not (here.folder / "store" / "schemas").exists()


def test_bad_policies_are_refused(here):
    with pytest.raises(FlowError, match="Did you mean 'block'"):
        here.flow(on_schema_change="blok")
    rows = here.flow().read("in.csv")
    with pytest.raises(FlowError, match="no policy 'ignore' for a column"):
        rows.on_schema_change(columns={"a": "ignore"})
    with pytest.raises(FlowError, match="right after a read"):
        rows.select("a").on_schema_change("block")


def test_only_repairs_with_which_the_whole_flow_is_valid_are_offered(here, parquets, stop):
    flow = here.flow(on_schema_change="propagate")
    rows = parquets.read(flow, "in").rename(n="amount")
    flow.sql("SELECT sum(n) AS total FROM t", t=rows).write("out.parquet")
    parquets.put("in", amount=[1])
    here.run(flow)
    parquets.put("in", amount=["x"])
    assert not stop(flow).can_repair
    parquets.put("in", amount=["2"])
    stopped = stop(flow)
    assert "take 'amount'" not in stopped.text
    stopped.accept("cast 'amount' back")
    here.run(flow)
    assert here.rows() == [(2,)]
    parquets.put("in", amount=["007"])
    stop(flow)


def test_a_new_column_that_clashes_in_a_join_can_only_be_left_out(here, csvs, stop):
    flow = here.flow()
    csvs.read(flow, "a").join(csvs.read(flow, "b"), on="id").select("y").write("out.parquet")
    csvs.put("a", id=[1], x=[2])
    csvs.put("b", id=[1], y=[3])
    here.run(flow)
    csvs.put("a", id=[1], x=[2], unused=[0])
    here.run(flow)
    csvs.put("a", id=[1], x=[2], y=[9])
    stopped = stop(flow)
    assert "take the new column" not in stopped.text
    stopped.accept("leave the new column 'y' out")
    here.run(flow)
    assert here.rows() == [(3,)]


def test_a_column_that_only_whole_rows_use_counts_as_used(here, csvs, stop):
    flow = here.flow()
    csvs.read(flow, "in").distinct().aggregate(n="count(*)").write("out.parquet")
    csvs.put("in", a=[1, 1])
    here.run(flow)
    csvs.put("in", a=[1, 1], b=[1, 2])
    assert "it reaches distinct" in stop(flow).text


def test_a_split_is_not_joined_once_its_key_repeats(here, csvs, stop):
    flow = summing(here, csvs)
    csvs.put("in", id=[1, 2], day=[1, 1], amount=[5, 6])
    here.run(flow)
    csvs.put("in", id=[1, 2], day=[1, 1])
    csvs.put("sums", id=[1, 2], amount=[5, 6])
    stop(flow).accept("joined with 'sums.csv' on id")
    csvs.put("sums", id=[1, 1, 2], amount=[5, 5, 6])
    with pytest.raises(FlowError, match="no key of 'sums"):
        here.run(flow)


def test_cases_rank_proposals_elsewhere_and_become_a_rule_when_asked(here, csvs, stop, capsys):
    def changed(name, **settings):
        """By place and name, `amounts` is the likelier successor."""
        flow = summing(here, csvs, name, **settings)
        csvs.put(name, amount=[1], id=[1])
        here.run(flow)
        csvs.put(name, amounts=[2], id=[1], net=[3])
        return flow

    def first_proposal(stopped):
        return re.search("Proposed repair: (.*)", stopped.text)[1]

    stopped = stop(changed("a"))
    assert first_proposal(stopped).startswith("read 'amounts' as 'amount'")
    stopped.accept("read 'net'")
    stopped = stop(changed("b"))
    assert first_proposal(stopped) == "read 'net' as 'amount' (like 1 accepted before)."
    main(re.search("flowopt (accept .*)", stopped.text)[1].split())
    offer = re.search("flowopt (accept --rule .*)", capsys.readouterr().out)[1].split()
    flow = changed("c")
    stop(flow)  # It is only on offer.
    main(offer)
    here.run(flow)
    assert here.rows() == [(3,)]
    stop(changed("d", on_schema_change="block"))
    main(["accept", "--revoke", offer[-1]])
    stop(changed("e"))


def test_a_restored_source_withdraws_the_question(here, csvs, stop, archive, capsys):
    flow = summing(here, csvs)
    csvs.put("in", amount=[1])
    here.run(flow)
    csvs.put("in", amt=[1])
    stopped = stop(flow)
    main(["accept"])
    assert "read 'amt' as 'amount'" in capsys.readouterr().out
    csvs.put("in", amount=[1])
    here.run(flow)
    with pytest.raises(FlowError, match="No change"):
        stopped.accept()
    assert archive.cases() == []


def test_a_parquet_column_of_no_values_keeps_its_type(here, parquets):
    flow = summing(here, parquets, on_schema_change="block")
    for amount in ([1], pa.nulls(1)):
        parquets.put("in", amount=amount)
        here.run(flow)
    assert here.rows() == [(None,)]


def test_no_row_value_is_stored(here, csvs, stop):
    flow = summing(here, csvs)
    csvs.put("in", amount=[1])
    here.run(flow)
    csvs.put("in", amount=["4111-secret"])
    assert "4111" not in stop(flow).text
    assert not [p for p in (here.folder / "store").rglob("*.json") if "4111-" in p.read_text()]
