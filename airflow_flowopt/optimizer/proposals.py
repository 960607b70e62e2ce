"""The shape that measurements speak for. It is only ever proposed: a lock file adopts it."""

from dataclasses import dataclass, replace

from airflow_flowopt.costs.statistics import Knowledge
from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Decision, Shape
from airflow_flowopt.optimizer.shaping import shape_of
from airflow_flowopt.optimizer.shaping.layout import Layout
from airflow_flowopt.optimizer.shaping.order_tasks import measured_orders, shares_of_rows
from airflow_flowopt.optimizer.shaping.pricing import price_of
from airflow_flowopt.optimizer.shaping.split_branches import split_branches

_LEAST_SECONDS = 0.5


@dataclass(frozen=True)
class Proposal:
    layout: Layout
    shape: Shape
    seconds_now: float
    seconds: float

    @property
    def sentence(self) -> str:
        tasks = "; ".join(
            f"{s.task_id} after {' and '.join(s.needs + s.follows)}"
            if s.needs + s.follows
            else s.task_id
            for s in self.shape.segments
        )
        return (
            f"By measurements, other tasks ({tasks}) would take about {self.seconds:,.1f} s "
            f"instead of {self.seconds_now:,.1f} s, {1 - self.seconds / self.seconds_now:.0%} "
            "less. To adopt them, run `flowopt lock` on the DAG file and deploy its lock file."
        )


def proposal(written: FlowSpec, shape: Shape, knowledge: Knowledge) -> str | None:
    better = better_shape(written, shape, knowledge, [])
    return better.sentence if better else None


def better_shape(
    written: FlowSpec, shape: Shape, known: Knowledge, refusals: list[Decision]
) -> Proposal | None:
    """One that clearly beats the shape under which the measurements were taken."""
    if not shape.optimized or not known.models:
        return None
    layout = measured_layout(written, shape, known, refusals)
    other = shape_of(written, True, shape.disabled_rules, layout)
    if other.fingerprint == shape.fingerprint:
        return None
    now, then = price_of(shape, known), price_of(other, _carried_over(known, shape, other))
    if not then.clearly_beats(now, _LEAST_SECONDS):
        return None
    return Proposal(layout, other, now.seconds, then.seconds)


def measured_layout(
    written: FlowSpec, shape: Shape, known: Knowledge, refusals: list[Decision]
) -> Layout:
    unordered = shape_of(written, True, (*shape.disabled_rules, "order_tasks"), Layout())
    orders = measured_orders(unordered.flow, shape.flow, known.models)
    if not (shape.applies("merge_steps") and shape.applies(split_branches.__name__)):
        return Layout(orders)
    merged = shape_of(written, True, shape.disabled_rules, Layout(orders)) if orders else unordered
    merged = replace(merged, disabled_rules=shape.disabled_rules)
    return Layout(orders, split_branches(merged, _carried_over(known, shape, merged), refusals))


def _carried_over(known: Knowledge, running: Shape, other: Shape) -> Knowledge:
    """A foreign task is taken to need time in proportion to the rows that reach it."""
    before, models = shares_of_rows(running.flow), dict(known.models)
    for name, share in shares_of_rows(other.flow).items():
        if (key := other.flow.definitions[name]) in models and before.get(name):
            models[key] = replace(models[key], startup=models[key].startup * share / before[name])
    return replace(known, models=models)
