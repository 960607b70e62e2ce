"""The folder through which a test and its flows talk."""

from pathlib import Path

PARAMS = {"folder": ""}
NUMBERS = "{{ params.folder }}/numbers.csv"
OUTPUT = "{{ params.folder }}/out.csv"


def note(folder: str, name: str, line: object) -> int:
    """Adds a line to the file `name`, and returns how many it now has."""
    path = Path(folder, name)
    with path.open("a") as file:
        file.write(f"{line}\n")
    return len(path.read_text().splitlines())
