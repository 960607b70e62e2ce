import pytest
from pydantic import TypeAdapter

from airflow_flowopt.model.errors import FlowError
from airflow_flowopt.model.file_options import read_options, write_options
from airflow_flowopt.model.files import shown, write_format


def test_options_round_trip_through_json():
    for options in (
        read_options(types={"a": "DATE"}, null="NA", columns=["a"], header=False),
        write_options(delimiter=";"),
    ):
        adapter = TypeAdapter(type(options))
        assert adapter.validate_json(adapter.dump_json(options)) == options


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"delimeter": ";"}, "Did you mean 'delimiter'"),
        ({"sep": ";"}, "Did you mean 'delimiter'"),
        ({"format": "xml"}, "'parquet', 'csv'"),
        ({"types": {"a": int}}, "SQL types"),
        ({"encoding": "klingon"}, "cp1252"),
        ({"skip": -1}, "a count"),
        ({"columns": ["a"]}, "header=True or False"),
        ({"decimal": ",", "thousands": ","}, "must differ"),
    ],
)
def test_a_wrong_read_option_is_refused(keywords, message):
    with pytest.raises(FlowError, match=message):
        read_options(**keywords)


def test_the_suffix_gives_the_format():
    assert write_format("out/{{ params.day }}.CSV.gz", write_options()) == "csv"
    assert write_format("out.txt", write_options(format="jsonl")) == "jsonl"
    for path in ("out.xls", "out.xlsx.gz", "out", "out.parquet.gz", "out.csv.zip"):
        with pytest.raises(FlowError):
            write_format(path, write_options())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("/data/a?b@c.csv", None),
        ("s3://bucket/part-?.csv", None),
        ("http://host:8080/a@2x.csv", None),
        ("https://me:p@ss/w@host/a.csv", "https://***@host/a.csv"),
        ("https://token@host/a.csv", "https://***@host/a.csv"),
        ("https://host/a.csv?sig=secret&to=a@b", "https://host/a.csv?***"),
        ("https://host?to=a@b&sig=secret", "https://host?***"),
        ("sftp://me:a2/3?x@host/a.csv", "sftp://***@host/a.csv"),
        ("abfs://box/a.csv?sv=1&sig=secret", "abfs://box/a.csv?***"),
    ],
)
def test_shown_urls_hold_no_secrets(url, expected):
    assert shown(url) == (expected or url)
