"""Runs the checks in order, and says what was proved, refuted or left unchecked."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from ..._core.validation import MAX_UINT32, validate_integer
from .._schedules.findings import Finding, ScheduleError
from .._schedules.job import Job
from .._schedules.schedule import Schedule
from .._schedules.workers import Run
from . import structure
from .races import find_races

CHECKS = {
    "structure": "all ranks hold the same well-formed operators",
    "queues": "every task is queued exactly once",
    "thresholds": "every threshold is met exactly",
    "deadlock": "no interleaving deadlocks",
    "races": "no task can run before its data",
    "coverage": "every row is covered under any routing",
}
MAX_FINDINGS_PER_CHECK = 10


@dataclass
class Report:
    """The outcome of `audit` or `verify`.

    Attributes:
        checks: `"proved"`, `"refuted"` or `"unchecked"` for each check, by name.
        findings: The first ten defects of each check.
    """

    checks: dict[str, str] = field(default_factory=lambda: dict.fromkeys(CHECKS, "unchecked"))
    findings: list[Finding] = field(default_factory=list)

    def record_check(self, check: str, findings: Iterable[Finding]) -> bool:
        """Records the defects that a check found, and returns whether there were none."""
        found = list(islice(findings, MAX_FINDINGS_PER_CHECK))
        self.findings += found
        self.checks[check] = "refuted" if found else "proved"
        return not found


def audit(schedules: Iterable[Schedule], *, tokens: int | None = None, top_k: int | None = None) -> Report:
    """Checks the schedules of all ranks, and reports their defects without raising.

    Coverage needs `tokens` and `top_k`, which a schedule does not hold, and cannot be proved for a custom
    operator. A check also stays unchecked when one that it depends on is refuted.

    Args:
        schedules: Each rank's schedule in rank order, or a `Plan`.
        tokens: The most tokens on a rank.
        top_k: Experts that each token selects.

    Returns:
        The outcome of each check.

    Raises:
        ValueError: If only one of `tokens` and `top_k` is given, or there is no schedule.
    """
    if (tokens is None) != (top_k is None):
        raise ValueError("coverage needs both tokens and top_k; give both or neither")
    load = (
        None
        if tokens is None
        else (
            validate_integer("tokens", tokens, 0, MAX_UINT32),
            validate_integer("top_k", top_k, 1, MAX_UINT32),
        )
    )
    report = Report()
    try:
        job = Job(schedules)
    except ScheduleError as error:
        report.record_check("structure", error.findings)
        return report

    run = Run(job)
    well_formed = report.record_check("structure", structure.find_malformed_operators(job))
    queued_once = report.record_check("queues", structure.find_misqueued_tasks(job))
    exact = report.record_check("thresholds", structure.find_inexact_thresholds(job))
    finishes = report.record_check("deadlock", filter(None, [run.find_deadlock()]))
    if well_formed and queued_once:
        if exact and finishes:
            report.record_check("races", find_races(run))
        uncovered = structure.find_uncovered_rows(job, *load) if load else ()
        provable = load and all(op.kind != "custom" for op in job.ranks[0].operators)
        if (
            report.record_check("coverage", chain(structure.find_unshared_matmuls(job), uncovered))
            and not provable
        ):
            report.checks["coverage"] = "unchecked"
    return report


def verify(schedules: Iterable[Schedule], *, tokens: int | None = None, top_k: int | None = None) -> Report:
    """Does the same as `audit`, but raises on a defect.

    Raises:
        ScheduleError: If a check is refuted.
    """
    report = audit(schedules, tokens=tokens, top_k=top_k)
    if report.findings:
        raise ScheduleError(report.findings)
    return report
