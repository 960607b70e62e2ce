"""Reads the README and the manual, and keeps track of which examples a test runs."""

import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest

from airflow_flowopt.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TESTED = set()
_BLOCK_OR_HEADING = re.compile(r"^```(\w*)\n(.*?)^```|^#+ ([^\n]*)", re.DOTALL | re.MULTILINE)


def headings(page):
    return [heading for _, _, heading in _BLOCK_OR_HEADING.findall(page.read_text()) if heading]


def blocks_by_heading(page):
    """Each block as its language and its text."""
    found, current = defaultdict(list), None
    for language, text, heading in _BLOCK_OR_HEADING.findall(page.read_text()):
        if heading:
            current = heading
        else:
            found[current].append((language, text))
    return found


def section(page, heading):
    """The text up to the next heading."""
    text = (ROOT / "docs" / page).read_text()
    return re.split(r"\n#+ ", re.split(rf"\n#+ {re.escape(heading)}\n", text)[1])[0]


def runs(page, *sections):
    """Hands a test the blocks under these headings of a page in docs/, as `blocks`."""
    path = (ROOT / "docs" / page).resolve()
    TESTED.update((path, heading) for heading in sections)
    blocks = [text for heading in sections for _, text in blocks_by_heading(path)[heading]]
    return pytest.mark.parametrize("blocks", [blocks], ids=[path.stem])


def commands(block):
    """The arguments of each `flowopt` command in a block of shell."""
    lines = re.findall(r"(?:^|\s)flowopt (.*?)(?: > .*)?$", block, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def run_commands(block):
    assert commands(block)
    for arguments in commands(block):
        main(arguments)


def save(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
