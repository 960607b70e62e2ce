"""The lines of an author's code that would make a what-if so."""

from collections.abc import Iterator, Mapping
from typing import Any

from airflow_flowopt.model.flow import Step
from airflow_flowopt.model.function import Function
from airflow_flowopt.model.operations import Task

Line = dict[str, str]

_MEASURED = "Runs have measured this step, and measurements overrule what is stated here."
_UNSEEN = "Its operator or settings may still keep it a task of its own."
_TRUSTED = "This is a promise about the code, which flowopt takes on trust."


def lines_for_flow(flow_id: str, budget: float | None, deadline: float | None) -> Iterator[Line]:
    if keywords := _keywords({"budget": budget, "deadline": deadline}):
        yield _line(f"Flow({flow_id!r}, {keywords}, ...)", "where the flow is made")


def lines_for_step(
    step: Step,
    function: Function | None,
    change: Mapping[str, Any],
    *,
    is_whole_step: bool,
    is_measured: bool,
    rewritten: bool,
) -> Iterator[Line]:
    figures = {name: change[name] for name in ("cost", "selectivity")}
    effect, at = change["effect"], f"on {step.name}" + f", {step.origin}" * bool(step.origin)
    stated = _MEASURED if is_measured and _keywords(figures) else ""
    trusted = _TRUSTED if effect not in (None, "unknown") else ""
    if isinstance(step.operation, Task):
        promises = {"pure": False, "idempotent": False} if effect == "unknown" else {effect: True}
        if keywords := _keywords({**(promises if effect else {}), **figures}):
            call = f"annotate(task, {keywords})" if rewritten else f"flow.task(..., {keywords})"
            yield _line(call, at, trusted, _UNSEEN * bool(trusted), stated)
        return
    on_function = figures if function and not is_whole_step else {}
    if function and (effect or _keywords(on_function)):
        declared = (
            {} if (effect or function.effect) == "unknown" else {effect or function.effect: True}
        )
        decorator = f"@udf({_keywords({**declared, **on_function})})"
        yield _line(decorator, f"above def {function.name}", trusted, stated * bool(on_function))
    hinted = {} if on_function else figures
    if keywords := _keywords({**hinted, "engine": change["engine"]}):
        is_shared = not is_whole_step and _keywords(hinted)
        shared = "The hint is for the whole step, of which this is a part." if is_shared else ""
        yield _line(f".hint({keywords})", at, stated * bool(hinted), shared)


def _keywords(values: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in values.items()
        if value is not None
    )


def _line(code: str, where: str, *notes: str) -> Line:
    return {"code": code, "where": where, "note": " ".join(filter(None, notes))}
