"""Builds Airflow's tasks from a flow's shape, in the DAG or task group that is open."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from airflow.sdk.definitions._internal.contextmanager import TaskGroupContext

from airflow_flowopt.authoring.drafts import Draft
from airflow_flowopt.authoring.flow import Flow
from airflow_flowopt.authoring.task_sharing import merge_built
from airflow_flowopt.model.flow import FlowSpec, Step
from airflow_flowopt.model.operations import Task
from airflow_flowopt.model.plan import Role, Segment, Shape
from airflow_flowopt.operators.check_in import check_in_hook
from airflow_flowopt.operators.flow_in_dag import FlowInDag
from airflow_flowopt.operators.foreign import condition_hook, settings_of
from airflow_flowopt.operators.lineage import Lineage
from airflow_flowopt.operators.segment import SegmentOperator
from airflow_flowopt.operators.showing import show
from airflow_flowopt.optimizer.shaping.merged_shapes import apart
from airflow_flowopt.runtime.program import Program
from airflow_flowopt.sensors.gate import GATE_ID, FlowEnded
from airflow_flowopt.sensors.stand_in import stand_in_hook
from airflow_flowopt.sensors.statistics import SENSOR_ID, StatisticsSensor


def add_tasks(flow: Flow, written: FlowSpec, names: Mapping[Draft, str], program: Program) -> None:
    shape = program.shape
    group: Any = TaskGroupContext.get_current()
    # The fixed ids must not clash with another flow's in a group that gives no prefix.
    prefix = f"{group.group_id}." if group.group_id and not group.prefix_group_id else ""
    sensor_id = group.child_id(prefix + SENSOR_ID)
    task_ids = {segment.task_id: group.child_id(segment.task_id) for segment in shape.segments}
    place = group.group_id or flow.id
    in_dag = FlowInDag(shape.flow.id, shape.fingerprint, place, task_ids, sensor_id)
    assets = {names[draft]: asset for draft, asset in flow.assets.items()}
    schedule = getattr(group.dag.timetable, "asset_condition", None)
    tasks: dict[str, Any] = {}
    by_step: dict[str, Any] = {}
    for segment in (unmerged := apart(shape)).segments:
        options = settings_of(segment)
        task: Any
        if segment.role == "share":
            from airflow_flowopt.operators.fan_out import ShareOperator, Sharing

            mapped = ShareOperator.partial(sharing=Sharing(program, segment, in_dag), **options)
            task = mapped.expand(index=tasks[segment.needs[0]].output)
        elif shape.is_foreign(segment):
            step = shape.flow.by_name[segment.steps[0]]
            assert isinstance(step.operation, Task)
            recipe = flow.recipes[step.operation.key]
            try:
                task = recipe.build(options, lambda draft: by_step[names[draft]].output)
            except (TypeError, ValueError, RuntimeError) as error:
                raise step.error(error) from error
            if step.when:  # The author's own hook, which may come from `default_args`, follows.
                task._pre_execute_hook = condition_hook(step, task._pre_execute_hook)
            by_step[step.name] = task
        else:
            if segment.follows:
                options["trigger_rule"] = "none_failed"
            task = _operator_for(segment.role)(
                program=program,
                segment=segment,
                flow=in_dag,
                lineage=Lineage(_own_steps(shape, segment), flow.base, assets, schedule),
                do_xcom_push=True,
                multiple_outputs=False,
                doc_md=_described(segment),
                **options,
            )
        tasks[segment.task_id] = task
        task.set_upstream([tasks[name] for name in segment.needs + segment.follows])
    if unmerged is not shape:
        tasks = merge_built(shape, in_dag, tasks, by_step)
    for segment in shape.segments:
        task = tasks[segment.task_id]
        task_ids[segment.task_id] = task.task_id  # Airflow may have added a suffix.
        if shape.is_foreign(segment):
            task._pre_execute_hook = check_in_hook(in_dag, task._pre_execute_hook)
    sensor = _add_ending(prefix, written, shape, in_dag, list(tasks.values()))
    holder = next((task for task in tasks.values() if isinstance(task, SegmentOperator)), sensor)
    base = "" if flow.base == os.path.dirname(flow.file) else flow.base
    show(sensor.dag, written, shape, in_dag, holder, base=base, locked=program.locked)


def _operator_for(role: Role) -> type[SegmentOperator]:
    if role == "compute":  # Most flows have no other, and every task pays for its imports.
        return SegmentOperator
    from airflow_flowopt.operators import fan_out, phases

    operators: Mapping[Role, type[SegmentOperator]] = {
        "stage_in": phases.StageInOperator,
        "stage_out": phases.StageOutOperator,
        "move": phases.MoveOperator,
        "recovery_point": phases.RecoveryPointOperator,
        "deal": fan_out.DealOperator,
    }
    return operators[role]


def _add_ending(
    prefix: str, written: FlowSpec, shape: Shape, flow: FlowInDag, tasks: Sequence[Any]
) -> StatisticsSensor:
    last, queue = [task for task in tasks if not task.downstream_task_ids], _shared_queue(tasks)
    gate = FlowEnded(task_id=prefix + GATE_ID, **queue)
    sensor = StatisticsSensor(
        task_id=prefix + SENSOR_ID,
        written=written,
        shape=shape,
        flow=flow,
        gate_id=gate.task_id,
        **queue,
    )
    gate.set_upstream(list(_followable(last)))
    gate.set_downstream(sensor)
    # What waits for a task group waits until all its tasks have succeeded, so none is skipped.
    for task in () if sensor.task_group and sensor.task_group.group_id else last:
        if isinstance(task, SegmentOperator):  # Another's worker may not see the store.
            task._post_execute_hook = stand_in_hook(sensor, task._post_execute_hook)
    return sensor


def _described(segment: Segment) -> str:
    lists = {"Steps": segment.steps, "Transfers": segment.carries, "Shares out": segment.spreads}
    title, names = next(item for item in lists.items() if item[1])
    return f"{title}: " + ", ".join(f"`{name}`" for name in names)


def _own_steps(shape: Shape, segment: Segment) -> tuple[Step, ...]:
    """A source or an output is of the task that transfers it."""
    carried = {name for other in shape.segments for name in other.carries}
    names = segment.carries or (name for name in segment.steps if name not in carried)
    return tuple(map(shape.flow.by_name.__getitem__, names))


def _shared_queue(tasks: Iterable[Any]) -> dict[str, str]:
    """If all of a flow runs on one queue, no other need have a worker, or see the store."""
    queues = {task.queue for task in tasks}
    return {"queue": queues.pop()} if len(queues) == 1 else {}


def _followable(tasks: Sequence[Any]) -> Iterator[Any]:
    """A branch would skip the sensor, and a setup would take it for its teardown."""
    for task in tasks:
        if task.is_setup or hasattr(task, "do_branch"):
            yield from _followable(task.upstream_list)
        else:
            yield task
