"""Flows written in YAML: text to plain data, to checked models, to calls of `Flow`."""

import re
from pathlib import Path

from airflow_flowopt.model import limits

SUFFIXES = (".yaml", ".yml")
# NUL bytes are passed over for the sake of UTF-16.
_TOP_KEY = re.compile(rb"""(^|\r|\A[\x80-\xff{]+)["']?(flow|steps)["']? *:|^ +"flow":""", re.M)


def is_yaml(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def looks_like_a_flow(file: Path) -> bool:
    """Tells flows, bad ones too, from the other YAML files of a DAG folder."""
    try:
        with open(file, "rb") as opened:
            return bool(_TOP_KEY.search(opened.read(limits.YAML_BYTES).replace(b"\0", b"")))
    except OSError:
        return True  # Loading it says why it cannot be read.
