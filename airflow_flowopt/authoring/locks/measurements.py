"""Learned models as a lock keeps them: by name, rounded, and left alone under noise."""

from collections import Counter
from collections.abc import Mapping

from airflow_flowopt.authoring.locks.file import Figures
from airflow_flowopt.costs.statistics import Beliefs, Conditional, StepModel
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.optimizer.lowering import Catalog, lower

_NOISE_FACTOR, _NOISE_SECONDS = 2, 0.5


def beliefs_from(measurements: Mapping[str, Figures], flow: FlowSpec) -> Beliefs:
    keys = _keys(flow) if measurements else {}
    return {keys[name]: _model(figures) for name, figures in measurements.items() if name in keys}


def brought_up_to_date(
    measurements: Mapping[str, Figures], flow: FlowSpec, models: Beliefs
) -> dict[str, Figures]:
    found = dict(measurements)
    for name, key in _keys(flow).items():
        if key in models and (figures := _figures(models[key])):
            found[name] = (
                figures if name not in found or _differ(found[name], figures) else found[name]
            )
    return dict(sorted(found.items()))


def step_of(name: str) -> str:
    return name.partition(" #")[0]


def steadied(old: float | None, new: float | None) -> float | None:
    """Of some seconds: the old figure, unless the new one is news."""
    return (
        old if new is None or (old is not None and not _times_differ(old, new)) else _rounded(new)
    )


def _rounded(value: float) -> float:
    short = float(f"{value:.2g}")
    return int(short) if short.is_integer() else short


def _are_far_apart(first: float, second: float) -> bool:
    return max(first, second) > min(first, second) * _NOISE_FACTOR


def _keys(flow: FlowSpec) -> dict[str, str]:
    """By a step's name, numbered for its further parts. Keys themselves may hash local paths."""
    found, parts = {}, Counter[str]()
    for node in lower(flow.steps, dict.fromkeys(flow.by_name), Catalog(), lambda rule: True):
        if not node.is_bookkeeping:
            parts[node.step] += 1
            number = f" #{parts[node.step]}" if parts[node.step] > 1 else ""
            found[node.step + number] = node.key
    return found


def _figures(model: StepModel) -> Figures:
    usual = max(model.selectivities, key=lambda each: each.weight, default=None)
    figures = {
        "startup": model.startup or None,
        "cost": model.cost,
        "calls_per_row": model.calls_per_row,
        "rows": model.rows,
        "selectivity": usual.selectivity if usual else None,
    }
    return {kind: _rounded(value) for kind, value in figures.items() if value is not None}


def _model(figures: Figures) -> StepModel:
    share = figures.get("selectivity")
    return StepModel(
        figures.get("startup", 0.0),
        figures.get("cost"),
        figures.get("calls_per_row"),
        figures.get("rows"),
        () if share is None else (Conditional((), share, 1.0),),
    )


def _times_differ(old: float, new: float) -> bool:
    """A short time is mostly noise, however large the factor."""
    return _are_far_apart(old, new) and abs(old - new) > _NOISE_SECONDS


def _differ(old: Figures, new: Figures) -> bool:
    if _times_differ(_seconds(old), _seconds(new)):
        return True
    counts = new.keys() - {"startup", "cost"}
    return any(kind not in old or _are_far_apart(old[kind], new[kind]) for kind in counts)


def _seconds(figures: Figures) -> float:
    rows_in = figures.get("rows", 1) / (figures.get("selectivity") or 1)
    calls = rows_in * figures.get("calls_per_row", 1)
    return figures.get("startup", 0) + figures.get("cost", 0) * calls
