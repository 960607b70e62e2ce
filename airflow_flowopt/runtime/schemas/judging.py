"""Decides which changes to a source's columns pass, and ranks the repairs for the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product

from airflow_flowopt.model.schema import Column, Schema
from airflow_flowopt.model.schema_policy import Response, strictest
from airflow_flowopt.optimizer.column_lineage import Use
from airflow_flowopt.runtime.schemas.changes import Change, column_changes, keeps_reading
from airflow_flowopt.runtime.schemas.checking import Checker
from airflow_flowopt.runtime.schemas.precedents import Precedents
from airflow_flowopt.runtime.schemas.repairs import (
    Edit,
    Edits,
    Repair,
    as_it_is,
    choices,
    combined,
    repaired,
)
from airflow_flowopt.runtime.schemas.snapshots import Found, Snapshot
from airflow_flowopt.runtime.schemas.stops import Finding

MOST_PROPOSED = 4
_MOST_RANKED, _MOST_CHECKED, _STEPS_NAMED = 200, 24, 5


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...] = ()
    snapshot: Snapshot | None = None
    """To go on with. None if the flow must stop."""
    repairs: tuple[Repair, ...] = ()
    response: Response = "default"


class Judge:
    def __init__(
        self,
        snapshot: Snapshot,
        found: Found,
        checker: Callable[[], Checker],
        precedents: Precedents,
        policy: Callable[..., Response],
    ) -> None:
        self._snapshot, self._found, self._checker = snapshot, found, checker
        self._precedents, self._policy = precedents, policy
        self._taken = repaired(snapshot, found, ())

    def verdict(self) -> Verdict:
        changes = column_changes(self._snapshot, self._found, self._precedents.of_rename)
        if not changes:
            return Verdict(snapshot=self._taken)
        judged = [self._judged(change) for change in changes]
        findings = tuple(finding for finding, _ in judged)
        settled = [edits for finding, edits in judged if not finding.stops]
        stopping = [finding.change for finding in findings if finding.stops]
        if not stopping:
            onward = repaired(self._snapshot, self._found, combined(settled) or ())
            if not (fault := self._new_fault(onward.schema)):
                return Verdict(findings, onward)
            # Each is harmless by itself, but together they are not.
            findings = tuple(Finding(change, fault, True) for change in changes)
            settled, stopping = [], changes
        response = strictest(*(self._policy(each.column, each.to) for each in stopping))
        repairs = tuple(islice(self._repairs(stopping, settled), MOST_PROPOSED))
        for repair in repairs if response != "block" else ():
            if self._precedents.are_rules(repair.edits):
                effect = f"repaired by rule: {replace(repair, precedents=0)}"
                ruled = (Finding(f.change, effect, False) if f.stops else f for f in findings)
                return Verdict(tuple(ruled), repair.snapshot)
        return Verdict(findings, None, repairs, response)

    def _judged(self, change: Change) -> tuple[Finding, Edits]:
        """With the edits by which it passes, if it does."""
        checker, policy = self._checker(), self._policy(change.column, change.to)
        old, new, taken = self._snapshot.schema, self._taken.schema, as_it_is(change)
        alone = _with_change(old, new, change)
        undone = _with_change(new, old, _reversed(change))
        fault = "" if not checker.fault(new) else self._new_fault(alone)
        uses = [checker.use_of(change.column, old, undone)] if change.kind != "added" else []
        if change.kind in ("added", "renamed"):
            uses.append(checker.use_of(change.to or change.column, alone, new))
        is_used = any(use is None or use.steps for use in uses)
        is_awaited = checker.fault(old) and not checker.fault(new) and checker.fault(undone)
        if is_awaited:
            effect, is_harmless = "the flow is written for it", True
        elif fault:
            effect, is_harmless = f"the flow would fail. {fault}", False
        elif keeps_reading(change):
            effect, is_harmless = "it is read as before", True
        else:
            effect, is_harmless = _effect_of(*uses), not is_used
        if policy == "block":
            return Finding(change, f"{effect} (its policy is block)", True), ()
        if is_harmless:
            return Finding(change, effect, False), taken
        if policy in ("propagate", "ignore"):
            if change.kind == "renamed" and change.is_certain:
                edit = Edit("rename", change.column, change.to)
                return Finding(change, f"propagated: {edit}", False), (edit,)
            if not fault:
                return Finding(change, f"propagated: {effect}", False), taken
        return Finding(change, effect, True), ()

    def _new_fault(self, schema: Schema) -> str:
        """What was wrong with the flow before the change is for its run to report."""
        fault = self._checker().fault(schema)
        return "" if fault == self._checker().fault(self._snapshot.schema) else fault

    def _repairs(self, stopping: Sequence[Change], settled: Sequence[Edits]) -> Iterator[Repair]:
        precedents, snapshot, found = self._precedents, self._snapshot, self._found
        menus = [choices(change, snapshot, found, precedents.of_rename) for change in stopping]
        for menu in menus:
            menu.sort(key=lambda edits: -precedents.support(edits))
        # Meeting all changes alike comes first, since with many the other mixtures are countless.
        alike = ([menu[min(rank, len(menu) - 1)] for menu in menus] for rank in range(5))
        mixtures = chain(alike, islice(product(*menus), _MOST_RANKED))
        ranked = [edits for edits in dict.fromkeys(map(combined, mixtures)) if edits]
        ranked.sort(key=lambda edits: -precedents.support(edits))
        for edits in ranked[:_MOST_CHECKED]:
            after = repaired(snapshot, found, [*edits, *chain(*settled)])
            if after.columns and not self._checker().fault(after.schema):
                yield Repair(edits, after, precedents.count(edits))


def _effect_of(*uses: Use | None) -> str:
    if None in uses:
        return "the flow may use it"
    steps = list(dict.fromkeys(step for use in uses if use for step in use.steps))
    if not steps:
        return "no step uses it"
    more = f" and {len(steps) - _STEPS_NAMED} more" if len(steps) > _STEPS_NAMED else ""
    return f"it reaches {', '.join(steps[:_STEPS_NAMED])}{more}"


def _with_change(before: Schema, after: Schema, change: Change) -> Schema:
    """The first schema with just one of the changes that lead to the second."""
    name = change.to or change.column
    new = [column for column in after if column.name == name and change.kind != "dropped"]
    columns: list[Column] = []
    for column in before:
        columns += new if column.name == change.column else [column]
    return (*columns, *new) if change.kind == "added" else tuple(columns)


def _reversed(change: Change) -> Change:
    if change.kind == "renamed":
        return replace(change, column=change.to, to=change.column)
    if change.kind in ("added", "dropped"):
        return replace(change, kind="dropped" if change.kind == "added" else "added")
    return change
