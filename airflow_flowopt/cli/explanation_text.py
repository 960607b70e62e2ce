"""An explanation, laid out for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 200


def print_explanation(found: Mapping[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(f"Flow {found['flow']}, ordered for {found['objective']}", style="bold")
    for title, plan in (("As written", found["written"]), ("Optimized", found)):
        console.print(f"\n{title}: {_totals(plan)}", style="bold")
        console.print(_steps(plan))
    for title, refused in (("Changes", False), ("Left alone", True)):
        decisions = [d for d in found["decisions"] if (d["change"] == "refused") == refused]
        if decisions:
            console.print(f"\n{title}", style="bold")
        for d in decisions:
            change = "" if refused else f" {d['change']}"
            console.print(f"  {d['step']}{change}: {d['reason']} [{d['rule']}]", soft_wrap=True)


def _totals(plan: Mapping[str, Any]) -> str:
    count, estimate = len(plan["tasks"]), plan["estimate"]
    money = f" and ${estimate['dollars']:,.4g}" if estimate["dollars"] else ""
    return (
        f"{count} task{'s' * (count != 1)}, estimated at {_seconds(estimate['seconds'])}{money} "
        f"({_seconds(estimate['work'])} of work)"
    )


def _steps(plan: Mapping[str, Any]) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for heading in ("task", "step", "kind"):
        table.add_column(heading, overflow="fold")
    for heading in ("rows in", "rows out", "work"):
        table.add_column(heading, justify="right")
    for task in plan["tasks"]:
        for index, name in enumerate(task["steps"]):
            step = plan["steps"][name]
            rows = (f"{step[side]:,.0f}" for side in ("rows_in", "rows_out"))
            task_id = "" if index else task["task_id"]
            table.add_row(task_id, name, step["kind"], *rows, _seconds(step["seconds"]))
    return table


def _seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s"
