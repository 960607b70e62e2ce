"""Collects the files of a DAG folder."""

import re
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "dags_examples"
_FLOW_ID = re.compile(r'\bFlow\(\s*"(\w+)"')


def files_in(folder: Path, pattern: str = "**/*.py") -> dict[str, str]:
    return {
        str(path.relative_to(folder)): path.read_text(encoding="utf-8")
        for path in sorted(folder.glob(pattern))
    }


def as_written_twin(example: Path) -> dict[str, str]:
    """A copy of an example whose flow is called `<id>_as_written` and has the optimizer off.

    The provider's own switch covers a whole Airflow, and the two must run side by side.
    """
    text, flows = _FLOW_ID.subn(
        r'Flow("\1_as_written", optimize=False', example.read_text(encoding="utf-8")
    )
    if flows != 1:
        raise ValueError(f"{example} should build one Flow with a literal id, not {flows}.")
    return {f"{example.stem}_as_written.py": text}
