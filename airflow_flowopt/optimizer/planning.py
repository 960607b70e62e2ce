"""Plans the work inside a shape's segments, with whatever is known of the data by then."""

from collections.abc import Collection, Mapping

from airflow_flowopt.costs.model import CostModel
from airflow_flowopt.costs.objectives import estimate
from airflow_flowopt.model.graph import Graph, slots
from airflow_flowopt.model.plan import Plan, Shape
from airflow_flowopt.optimizer.context import Context
from airflow_flowopt.optimizer.guards import guarded
from airflow_flowopt.optimizer.lowering import Catalog, lower
from airflow_flowopt.optimizer.ordering import Orderer
from airflow_flowopt.optimizer.refusals import refusals
from airflow_flowopt.optimizer.rules import RULES, Rule
from airflow_flowopt.optimizer.rules.order_steps import order_steps
from airflow_flowopt.optimizer.stages import stages


def plan(
    shape: Shape, catalog: Catalog | None = None, cores: int = 1, skipped: Collection[str] = ()
) -> Plan:
    written, context = prepared(shape, catalog or Catalog(), cores, skipped)
    graph = unordered = written
    for rule in RULES:
        if shape.applies(rule.__name__):
            unordered = graph
            graph = _applied(rule, graph, context)
    if shape.applies(order_steps.__name__):
        context.decisions.extend(refusals(graph, order_steps.__name__))
    else:
        unordered = graph
    graph = guarded(unordered, graph)
    decisions = tuple(dict.fromkeys(context.decisions))
    return Plan(shape, graph, estimate(shape, graph, context.model), decisions)


def prepared(
    shape: Shape, catalog: Catalog, cores: int, skipped: Collection[str] = ()
) -> tuple[Graph, Context]:
    """The graph in written order, and the context in which rules would change it."""
    steps = [step for step in shape.flow.steps if step.name not in skipped]
    graph = lower(steps, _stage_of(shape), catalog, shape.applies)
    model = CostModel(graph, cores)
    orderer = Orderer(shape, model, enabled=shape.applies(order_steps.__name__))
    return graph, Context(shape, model, orderer)


def _stage_of(shape: Shape) -> Mapping[str, object]:
    return {
        name: (segment.task_id, index)
        for segment in shape.segments
        for index, stage in enumerate(stages(shape.flow, segment))
        for name in stage
    }


def _applied(rule: Rule, graph: Graph, context: Context) -> Graph:
    context.rule = rule.__name__
    changed = rule(graph, context)
    if changed is not graph:
        for node in changed:
            for name, columns in zip(node.inputs, node.reads, strict=True):
                if lost := set(slots(columns)) - changed.provides[name]:
                    raise AssertionError(f"{context.rule} left {node.name} without {sorted(lost)}")
    return changed
