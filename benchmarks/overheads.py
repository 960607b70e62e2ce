"""What the package costs before any row moves: parsing, being installed, and starting a command.

python -m benchmarks.overheads

Each sample is a new process, and the things compared take turns. What one adds to another is the
median of the differences within a round. Bytecode is compiled first, as an install does.
"""

import argparse
import compileall
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import airflow_flowopt
from benchmarks.harness.command import FLOWOPT
from benchmarks.harness.server import isolated_environment

STEPS = 50


class Sample(NamedTuple):
    clock: float
    cpu: float


Measure = Callable[[], Sample]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="quicker things get more")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    compileall.compile_dir(Path(airflow_flowopt.__file__).parent, quiet=1)
    print("| What | Seconds | Beside | Adds | Adds in CPU time | Goal |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(prefix="flowopt-overheads-") as scratch:
        bench = Bench(Path(scratch))
        for part in options.parts:
            PARTS[part](bench, options.rounds)


def parsing(bench: "Bench", rounds: int) -> None:
    ordinary, plain, locked = (
        bench.file(name, text)
        for name, text in (("ordinary", _dag()), ("plain", _flow()), ("locked", _flow()))
    )
    bench.command(FLOWOPT, "lock", locked)
    with bench.parser(bench.python_with) as parse:
        base, *flows = _in_turns([partial(parse, f) for f in (ordinary, locked, plain)], 3 * rounds)
    beside = f"a DAG of {STEPS} tasks", base
    _report(f"Parsing a flow of {STEPS} steps, with a lock file", flows[0], 0.15, beside)
    _report(f"Parsing a flow of {STEPS} steps, without", flows[1], 0.5, beside)


def installing(bench: "Bench", rounds: int) -> None:
    file, pythons = bench.file("ordinary", _dag()), (bench.python_with, bench.python_without)
    with bench.parser(pythons[0]) as one, bench.parser(pythons[1]) as other:
        ours, base = _in_turns([partial(one, file), partial(other, file)], 3 * rounds)
    _report("Parsing another DAG", ours, 0.05, ("not installed", base))
    # `plugins` is the worst case: to list a plugin's tabs, Airflow loads the models of its API.
    for command, times in (("providers list", 2 * rounds), ("plugins", rounds)):
        words = "-m", "airflow", *command.split()
        ours, base = _in_turns([partial(bench.command, each, *words) for each in pythons], times)
        _report(f"`airflow {command}`", ours, 0.05, ("not installed", base))


def commands(bench: "Bench", rounds: int) -> None:
    (helps,) = _in_turns([partial(bench.command, FLOWOPT, "--help")], 3 * rounds)
    _report("`flowopt --help`", helps, 0.3)
    file = bench.file("tiny", _TINY)
    file.with_name("orders.csv").write_text("city,amount\nOslo,3\nLima,4\nOslo,5\n")
    sides = {
        "import": (sys.executable, "-c", _IMPORT_AIRFLOW),
        "`flowopt run` of a tiny flow": (FLOWOPT, "run", file),
        "`flowopt explain` of it": (FLOWOPT, "explain", file),
        "A script that calls its `flow.test`": (sys.executable, file),
    }
    base, *others = _in_turns([partial(bench.command, *side) for side in sides.values()], rounds)
    for what, samples in zip(list(sides)[1:], others, strict=True):
        _report(what, samples, None, ("importing Airflow", base))


PARTS = {part.__name__: part for part in (parsing, installing, commands)}


class Bench:
    def __init__(self, folder: Path) -> None:
        self._folder, self._variables = folder, isolated_environment(folder / "home")
        self.python_with = self._python("with", lambda name: True)
        self.python_without = self._python("without", lambda name: "airflow_flowopt" not in name)

    def file(self, name: str, text: str) -> Path:
        (path := self._folder / "dags" / f"{name}.py").parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def command(self, *words: str | Path) -> Sample:
        clock, cpu = time.perf_counter(), _cpu_of_children()
        done = subprocess.run(words, cwd=self._folder, env=self._variables, capture_output=True)
        if done.returncode:
            raise SystemExit(f"{words} failed:\n{done.stderr.decode()}")
        return Sample(time.perf_counter() - clock, _cpu_of_children() - cpu)

    @contextmanager
    def parser(self, python: Path) -> Iterator[Callable[[Path], Sample]]:
        reading, writing = os.pipe()
        words = python, "-P", Path(__file__).with_name("dag_parser.py"), str(writing)
        with (
            open(reading) as answers,
            subprocess.Popen(
                words,
                cwd=self._folder,
                env=self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[writing],
                text=True,
            ) as process,
        ):
            os.close(writing)

            def parse(file: Path) -> Sample:
                print(file, file=process.stdin, flush=True)
                if not (answer := answers.readline()):
                    raise SystemExit(f"{file.name} could not be parsed.")
                return Sample(*map(float, answer.split()))

            yield parse

    def _python(self, name: str, has: Callable[[str], bool]) -> Path:
        """Of an environment with links to some of this one's packages and their entry points."""
        venv.create(home := self._folder / name, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if has(entry.name):
                (packages / entry.name).symlink_to(entry)
        return home / "bin" / "python"


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _in_turns(sides: Sequence[Measure], rounds: int) -> list[list[Sample]]:
    """A first round warms the file cache, and does not count."""
    samples: list[list[Sample]] = [[] for _ in sides]
    for number in range(rounds + 1):
        for side, taken in list(zip(sides, samples, strict=True))[:: -1 if number % 2 else 1]:
            taken.append(side())
    return [taken[1:] for taken in samples]


def _report(
    what: str,
    samples: Sequence[Sample],
    goal: float | None,
    beside: tuple[str, Sequence[Sample]] | None = None,
) -> None:
    name, base = beside or ("", [Sample(0, 0)] * len(samples))
    pairs = list(zip(samples, base, strict=True))
    clock = median(ours.clock - theirs.clock for ours, theirs in pairs)
    cpu = median(ours.cpu - theirs.cpu for ours, theirs in pairs)
    other = f"{name}: {median(sample.clock for sample in base):.3f}" if beside else ""
    verdict = f"{goal} s: {'met' if clock < goal else 'missed'}" if goal else ""
    seconds = median(sample.clock for sample in samples)
    print(f"| {what} | {seconds:.3f} | {other} | {clock:.3f} | {cpu:.3f} | {verdict} |", flush=True)


def _dag() -> str:
    """A chain of TaskFlow tasks."""
    numbers = range(1, STEPS + 1)
    tasks = "".join(f"@task\ndef step_{n}(path):\n    return path + '{n}'\n\n" for n in numbers)
    calls = "".join(f"    path = step_{n}(path)\n" for n in numbers)
    opening = "with DAG('ordinary', schedule='@daily'):\n    path = 'input'\n"
    return f"from airflow.sdk import DAG, task\n\n{tasks}{opening}{calls}"


def _flow() -> str:
    """A read, a write, and between them Python functions, SQL columns and filters, a third each."""
    lines = ["from airflow_flowopt import Flow, udf", "flow = Flow('long', schedule='@daily')"]
    lines.append("rows = flow.read('input/{{ ds }}.parquet')")
    for n in range((STEPS - 2) // 3):
        lines += [
            f"@udf(pure=True)\ndef score_{n}(x{n}: float) -> float:\n    return x{n} * {n} + 1",
            f"rows = rows.derive(s{n}=score_{n})",
            f"rows = rows.derive(x{n + 1}='coalesce(s{n}, 0) * weight + {n}')",
            f"rows = rows.filter(\"s{n} > {n} and kind <> 'k{n}'\")",
        ]
    return "\n".join([*lines, "rows.write('out/{{ ds }}.parquet')", "dag = flow.to_dag()", ""])


# With the garbage collector held back as `flowopt` holds it.
_IMPORT_AIRFLOW = "import gc; gc.disable(); from airflow.sdk import DAG; gc.freeze()"

_TINY = """
from airflow_flowopt import Flow, udf

@udf(pure=True)
def tax(amount: int) -> float:
    return amount / 4

flow = Flow("tiny")
orders = flow.read("orders.csv")
orders.derive(tax=tax).filter("amount > 3").aggregate(by="city", tax="sum(tax)").write("tax.csv")
dag = flow.to_dag()

if __name__ == "__main__":
    flow.test({orders: [{"city": "Oslo", "amount": 5}]})
"""

if __name__ == "__main__":
    main()
