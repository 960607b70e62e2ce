"""All that there is to say of a plan, as plain data for a terminal, JSON or a page."""

from dataclasses import asdict
from typing import Any

from airflow_flowopt.model.flow import FlowSpec
from airflow_flowopt.model.plan import Decision, Plan, Shape
from airflow_flowopt.model.serialization import FORMAT_VERSION
from airflow_flowopt.optimizer.insights import alternatives, precedence_edges, savings_by_annotation
from airflow_flowopt.optimizer.lowering import Catalog
from airflow_flowopt.optimizer.planning import plan
from airflow_flowopt.optimizer.proposals import as_scheduled, better_shape
from airflow_flowopt.optimizer.shaping import shape_of
from airflow_flowopt.optimizer.stages import stages
from airflow_flowopt.optimizer.tuning import tuned


def explanation(written: FlowSpec, shape: Shape, catalog: Catalog, cores: int) -> dict[str, Any]:
    every_stage = [stage for segment in shape.segments for stage in stages(shape.flow, segment)]
    chosen = tuned(shape, catalog, cores, every_stage)[0]
    refusals: list[Decision] = []
    better = better_shape(written, shape, as_scheduled(catalog.knowledge), refusals)
    decisions = dict.fromkeys((*shape.decisions, *refusals, *chosen.decisions))
    return {
        "version": FORMAT_VERSION,
        "flow": written.id,
        "objective": written.objective,
        **_summary(chosen),
        "choices": {},
        "runs_learned_from": catalog.knowledge.runs,
        "decisions": [asdict(decision) for decision in decisions],
        "proposal": better.sentence if better else None,
        "alternatives": [
            {"order": list(other.order), "estimate": _estimate(other)}
            for other in alternatives(shape, catalog, cores)
        ],
        "precedence": [list(edge) for edge in precedence_edges(shape, catalog)],
        "advice": [
            {
                "step": name,
                "saving": saving,
                "text": f"declaring `{name}` pure would save {saving:.0%}",
            }
            for name, saving in savings_by_annotation(written, chosen, catalog, cores)
        ],
        "written": _summary(plan(shape_of(written, optimize=False), catalog, cores)),
    }


def _summary(planned: Plan) -> dict[str, Any]:
    return {
        "order": list(planned.order),
        "tasks": [
            {
                "task_id": segment.task_id,
                "engine": "airflow" if planned.shape.is_foreign(segment) else segment.engine,
                "steps": list(planned.order_in(segment)),
                "upstream": [*segment.needs, *segment.follows],
            }
            for segment in planned.shape.segments
        ],
        "estimate": _estimate(planned),
        "steps": {label: _step(planned, label) for label in planned.order},
    }


def _estimate(planned: Plan) -> dict[str, float]:
    estimate = planned.estimate
    return {"seconds": estimate.seconds, "dollars": estimate.dollars, "work": estimate.work}


def _step(planned: Plan, label: str) -> dict[str, Any]:
    nodes = planned.graph.work_of(label)
    names, estimates = {node.name for node in nodes}, planned.estimate.nodes
    inner = {name for node in nodes for name in node.inputs}
    return {
        "kind": nodes[0].traits.kind,
        "rows_in": sum(estimates[n.name].rows_in for n in nodes if names.isdisjoint(n.inputs)),
        "rows_out": sum(estimates[name].rows_out for name in sorted(names - inner)),
        "seconds": sum(estimates[node.name].seconds for node in nodes),
        "calls": sum(estimates[node.name].calls for node in nodes),
        "dollars": sum(estimates[node.name].dollars for node in nodes),
    }
