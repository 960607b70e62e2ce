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


def twin(flow_file: Path, flow_id: str, *arguments: str) -> str:
    """The file's text, in which its flow has another id and these further arguments."""
    call = ", ".join([f'Flow("{flow_id}"', *arguments])
    text, flows = _FLOW_ID.subn(call, flow_file.read_text(encoding="utf-8"))
    if flows != 1:
        raise ValueError(f"{flow_file} should build one Flow with a literal id, not {flows}.")
    return text


def as_written_twin(example: Path) -> dict[str, str]:
    """A copy of an example whose flow is called `<file name>_as_written`, with the optimizer off.

    The provider's own switch covers a whole Airflow, and the two must run side by side.
    """
    flow_id = f"{example.stem}_as_written"
    return {f"{flow_id}.py": twin(example, flow_id, "optimize=False")}
