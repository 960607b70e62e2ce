"""Orders chains of pure foreign tasks, by the same search as any other steps."""

from collections.abc import Iterator
from dataclasses import replace

from airflow_flowopt.model.flow import FlowSpec, Step, in_running_order
from airflow_flowopt.model.operations import Task
from airflow_flowopt.model.plan import Decision
from airflow_flowopt.optimizer.sequencing import Job, best_order, price


def order_tasks(flow: FlowSpec, decisions: list[Decision]) -> FlowSpec:
    for step in flow.steps:
        if isinstance(step.operation, Task) and (obstacle := _obstacle(step)):
            decisions.append(Decision("order_tasks", "refused", step.name, obstacle))
    for names in list(_chains(flow)):
        chain = [flow.by_name[name] for name in names]
        jobs = [_job(step, chain[:index]) for index, step in enumerate(chain)]
        order = best_order(jobs)
        if order == sorted(order):
            continue
        costs = f"from {price(jobs, sorted(order)):.4g} to {price(jobs, order):.4g} seconds a row"
        for place, index in enumerate(order):
            if passed := [repr(names[other]) for other in order[place:] if other < index]:
                reason = f"runs ahead of {', '.join(passed)}, which takes the chain {costs}"
                decisions.append(Decision("order_tasks", "moved", names[index], reason))
        flow = _rechained(flow, chain, [chain[index] for index in order])
    return flow


def _obstacle(step: Step) -> str | None:
    task = step.operation
    assert isinstance(task, Task)
    if not task.pure:
        return "it is not declared pure, so it keeps its place"
    if task.reads is None and task.writes is None:
        return "it declares neither reads= nor writes=, so it keeps its place"
    return "it may be skipped, so it keeps its place" if step.when else None


def _chains(flow: FlowSpec) -> Iterator[list[str]]:
    """Runs of movable tasks in which each waits for the one before, and nothing else does."""
    successors: dict[str, set[str]] = {step.name: set() for step in flow.steps}
    for step in flow.steps:
        for name in step.predecessors:
            successors[name].add(step.name)
    by_end: dict[str, list[str]] = {}
    for step in flow.steps:
        if not isinstance(step.operation, Task) or _obstacle(step):
            continue
        previous = step.after[0] if len(set(step.predecessors)) == 1 and step.after else None
        continues = previous in by_end and successors[previous] == {step.name}
        by_end[step.name] = [*(by_end.pop(previous) if previous and continues else []), step.name]
    yield from (chain for chain in by_end.values() if len(chain) > 1)


def _job(step: Step, earlier: list[Step]) -> Job:
    task = step.operation
    assert isinstance(task, Task)
    after = frozenset(
        index
        for index, other in enumerate(earlier)
        if isinstance(other.operation, Task)
        and (other.name in task.uses or task.conflicts_with(other.operation))
    )
    cost, selectivity = step.hints.cost, step.hints.selectivity
    return Job(1.0 if cost is None else cost, 1.0 if selectivity is None else selectivity, after)


def _rechained(flow: FlowSpec, written: list[Step], ordered: list[Step]) -> FlowSpec:
    in_place_of = {
        written[0].name: replace(ordered[0], after=written[0].after, follows=written[0].follows)
    }
    for old, previous, step in zip(written[1:], ordered, ordered[1:], strict=False):
        in_place_of[old.name] = replace(step, after=(previous.name,), follows=())
    end = {written[-1].name: ordered[-1].name}
    steps = (in_place_of.get(step.name) or step.rewired(end) for step in flow.steps)
    return replace(flow, steps=in_running_order(steps))
