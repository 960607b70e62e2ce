"""A file that was saved again in another encoding than the one that its read names."""

import pytest

from airflow_flowopt.model.errors import FlowError

TEXT = "id,name\n1,Zoë €\n"


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_wins(read, saved_as):
    types, rows = read({"a.csv": TEXT.encode(saved_as)}, encoding="cp1252")
    assert (list(types), rows) == (["id", "name"], [("1", "Zoë €")])


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "cp1250"])
def test_utf8_is_not_garbled(read, encoding):
    with pytest.raises(FlowError, match=r"a\.csv' is UTF-8 text"):
        read({"a.csv": TEXT}, encoding=encoding)


@pytest.mark.parametrize("name", ["plain", "Fuß“"])
def test_text_that_is_utf8_by_chance_is_read_as_named(read, name):
    content = f"id,name\n1,{name}\n".encode("cp1252")
    assert read({"a.csv": content}, encoding="cp1252")[1] == [("1", name)]
