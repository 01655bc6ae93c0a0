"""Defects of a schedule."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A defect of a schedule.

    Attributes:
        check: The check that found it, such as `"races"`.
        message: What is wrong.
        rank: The rank whose schedule has it.
        task: The task id, if one is concerned.
        event: The event id, if one is concerned.
        chain: For a deadlock, the waits that lead to it.
    """

    check: str
    message: str
    rank: int
    task: int | None = None
    event: int | None = None
    chain: tuple[str, ...] = ()

    def __str__(self) -> str:
        location = {"rank": self.rank, "task": self.task, "event": self.event}
        where = ", ".join(f"{name} {number}" for name, number in location.items() if number is not None)
        return "\n    ".join([f"{self.check}: {where}: {self.message}", *self.chain])


class ScheduleError(ValueError):
    """A schedule would hang or give a wrong result.

    Attributes:
        findings: The defects, as a tuple of `Finding`.
    """

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))
