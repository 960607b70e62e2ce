import importlib.util
import os
import subprocess
import sys
import uuid

import pytest

from airflow_flowopt.authoring.udf import describe

FLOW = """
import enum, functools, logging, re, threading
from dataclasses import dataclass
from pathlib import Path
import fingerprinted_helpers as helpers
from airflow_flowopt import udf, param, resource

HERE = Path(__file__).parent
WORDS = {"a", "b", "c", "d"}
LENGTHS = {word: 1 for word in WORDS}
PATTERN = re.compile("x+")
LOCK, LOG = threading.Lock(), logging.getLogger(__name__)
UNUSED = 100

class Kind(enum.Enum):
    ONE = "one"

@dataclass
class Model:
    weight: int = 11
    def predict(self, x):
        return x * self.weight + 12

MODEL = Model(13)

@functools.lru_cache
def helper(x):
    return helper(x - 1) if x else 14

def client():
    return 15

def make(factor):
    @udf(pure=True)
    def f(x: int, k, lang, api, offset=16) -> int:
        from fingerprinted_lazy import lazy
        with LOCK:
            LOG.info(HERE / "model", Kind.ONE, x in {"p", "q", "r"}, WORDS, LENGTHS, PATTERN)
        return helper(x) + MODEL.predict(x) + helpers.used(x) + lazy() + factor
    return f

function = make(17).bind(k=18, lang=param("lang"), api=resource(client))
"""
FILES = {
    "flow.py": FLOW,
    "fingerprinted_helpers.py": "def used(x): return 19\ndef unused(x): return 200\n",
    "fingerprinted_lazy.py": "def lazy(): return 21\n",
}


def write(folder, old="", new=""):
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new))
    return folder


def fingerprint(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        spec = importlib.util.spec_from_file_location(f"dag_{uuid.uuid4().hex}", folder / "flow.py")
        module = importlib.util.module_from_spec(spec)
        patch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        del sys.modules["fingerprinted_helpers"]
        return describe(module.function, "row")[0].fingerprint


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in (11, 12, 13, 14, 15, 16, 17, 18, 19, 21)),
        ('"d"', '"e"'),
        ("x+", "x*"),
        ('"one"', '"uno"'),
        ('param("lang")', 'param("tongue")'),
        ("-> int", "-> float"),
    ],
)
def test_changes_with_what_the_function_uses(tmp_path, old, new):
    assert fingerprint(write(tmp_path / "a")) != fingerprint(write(tmp_path / "b", old, new))


@pytest.mark.parametrize(
    ("old", "new"), [("100", "99"), ("200", "99"), ("def make", "\n\n# A remark.\ndef make")]
)
def test_ignores_the_rest(tmp_path, old, new):
    assert fingerprint(write(tmp_path / "a")) == fingerprint(write(tmp_path / "b", old, new))


def test_is_the_same_in_every_process(tmp_path):
    folder = write(tmp_path / "a")
    program = (
        "import flow; from airflow_flowopt.authoring.udf import describe;"
        "print(describe(flow.function, 'row')[0].fingerprint, end='')"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", program],
            env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": str(folder)},
            text=True,
        )
        for seed in "123"
    }
    assert printed == {fingerprint(folder)}


def test_sees_a_helper_that_is_defined_further_down(tmp_path):
    def early(factor):
        path = tmp_path / f"late{factor}.py"
        path.write_text(
            "def f(x: int) -> int: return helper(x)\n"
            "described = describe(f, 'row')[0]\n"
            f"def helper(x): return x * {factor}\n"
        )
        names = {"describe": describe}
        exec(compile(path.read_text(), str(path), "exec"), names)
        return names["described"].fingerprint

    assert early(2) != early(3)


def test_a_docstring_is_no_part_of_a_fingerprint():
    def first(x: int) -> int:
        """One text."""
        return x + 1

    def second(x: int) -> int:
        """Another."""
        return x + 1

    assert describe(first, "row")[0].fingerprint == describe(second, "row")[0].fingerprint
