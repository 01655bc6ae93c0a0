"""The schedules of all ranks, flattened into one table of queue entries."""

from collections.abc import Iterable, Iterator

import numpy as np

from .._records import NO_WAIT, DynamicType, Integers
from .findings import Finding, ScheduleError
from .schedule import Operator, Schedule

QUEUES = ("cube", "vector")


class RankColumns:
    """The few columns of a schedule that decide its order, so that a job need not hold every descriptor."""

    def __init__(self, schedule: Schedule) -> None:
        given: object = schedule
        if not isinstance(given, Schedule):
            raise TypeError(
                f"expected a Schedule for each rank, not a {type(given).__name__}; "
                "load_images and from_image make them from images"
            )
        tasks = schedule.tasks
        self.operators = schedule.operators()
        self.queues = [np.array(queue, np.int64) for queue in (schedule.cube_queue, schedule.vector_queue)]
        self.thresholds = np.array(schedule.thresholds, np.int64)
        self.dynamic_data, self.cores = schedule.dynamic_data, schedule.num_cube_cores
        self.task_index = tasks["task_index"].astype(np.int64)
        self.waits = tasks["dependent_event"].astype(np.int64)
        self.signals = tasks["trigger_event"].astype(np.int64)
        # A put's entry in each of its three tables, which also selects its destination.
        self.table_entries = tasks["inputs"]["base_ptr_offset"][:, (0, 2, 3)]
        # Workers add the offset of an operand that is not dynamic. A column for each input, then each output.
        sides = tasks["inputs"], tasks["outputs"]
        self.shifted = np.hstack(
            [(side["base_ptr_offset"] != 0) & (side["dynamic_shape"] == 0) for side in sides]
        )

    def find_operator(self, task: int) -> Operator:
        return next(op for op in self.operators if task in op.task_ids)


class Job:
    """Every queue entry of every rank, each worker's entries together and in the order it takes them.

    Workers are numbered across the job, by rank, then cube before vector. So are events: event e of rank r
    is `r * events_per_rank + e`. `ScheduleError` is raised if an id points outside its table.

    Attributes:
        task, worker, waits, signals: For each entry, its task id, its worker and its two events.
        bounds: Worker w has the entries `bounds[w]` to `bounds[w + 1] - 1`.
    """

    def __init__(self, schedules: Iterable[Schedule]) -> None:
        self.ranks = [RankColumns(schedule) for schedule in schedules]
        if not self.ranks:
            raise ValueError("a job needs the schedule of each rank, but none was given")
        self.ep, self.cores = len(self.ranks), self.ranks[0].cores
        self.local_experts = self.ranks[0].dynamic_data.dynamic_group_size
        if findings := list(self._find_invalid_headers()) or list(self._find_ids_out_of_range()):
            raise ScheduleError(findings)

        self.workers_per_rank = len(QUEUES) * self.cores
        # Each rank's last event is unused, with threshold 0, and represents NO_WAIT.
        self.events_per_rank = max(len(columns.thresholds) for columns in self.ranks) + 1
        self.thresholds = np.concatenate(
            [np.pad(c.thresholds, (0, self.events_per_rank - len(c.thresholds))) for c in self.ranks]
        )
        per_rank = [self._build_entries(rank) for rank in range(self.ep)]
        self.task, self.waits, self.signals, lengths = map(np.concatenate, zip(*per_rank, strict=True))
        self.worker = np.repeat(np.arange(len(lengths)), lengths)
        self.bounds = np.concatenate([[0], np.cumsum(lengths)])

    def get_entry_slice(self, rank: int) -> slice:
        return slice(*self.bounds[:: self.workers_per_rank][rank : rank + 2])

    def locate_entry(self, entry: int) -> tuple[int, int, int]:
        """Returns an entry's rank, its task id, and the event it waits for as that rank numbers it."""
        rank, event = divmod(int(self.waits[entry]), self.events_per_rank)
        return rank, int(self.task[entry]), NO_WAIT if event == self.events_per_rank - 1 else event

    def format_entry(self, entry: int) -> str:
        rank, task, _ = self.locate_entry(entry)
        queue, core = divmod(int(self.worker[entry]) % self.workers_per_rank, self.cores)
        name = self.ranks[rank].find_operator(task).name
        return f"task {task} ({name}) of rank {rank}, {QUEUES[queue]} worker {core}"

    def _compute_destinations(self, rank: int) -> Integers:
        """Returns the rank on which each task signals."""
        columns = self.ranks[rank]
        destinations = np.full(len(columns.signals), rank)
        for op in columns.operators:
            if op.is_put:
                destinations[op.span] = columns.table_entries[op.span, 0] // self.local_experts
        return destinations

    def _build_entries(self, rank: int) -> tuple[Integers, Integers, Integers, Integers]:
        columns, stride = self.ranks[rank], self.events_per_rank
        shares = [queue[core :: self.cores] for queue in columns.queues for core in range(self.cores)]
        task = np.concatenate(shares)
        waits = rank * stride + np.minimum(columns.waits, stride - 1)
        signals = self._compute_destinations(rank) * stride + columns.signals
        return task, waits[task], signals[task], np.array([len(share) for share in shares])

    def _find_invalid_headers(self) -> Iterator[Finding]:
        for rank, columns in enumerate(self.ranks):
            data = columns.dynamic_data
            needs_groups = any(op.is_matmul or op.is_swiglu for op in columns.operators)
            if data.dynamic_group_size < 1 or (
                needs_groups and data.dynamic_type != DynamicType.DSV3_MOE_FFN
            ):
                message = f"dynamic_data is {tuple(data)}, so workers would skip every matmul and SwiGLU"
                yield Finding("structure", message, rank)
            elif columns.cores < 1:
                yield Finding("structure", f"it has {columns.cores} cube cores", rank)
            elif (columns.cores, data) != (self.cores, self.ranks[0].dynamic_data):
                yield Finding("structure", "its worker count or dynamic_data differs from rank 0's", rank)

    def _find_ids_out_of_range(self) -> Iterator[Finding]:
        for rank, columns in enumerate(self.ranks):
            tasks, events = len(columns.waits), len(columns.thresholds)
            for name, queue in zip(QUEUES, columns.queues, strict=True):
                for task in queue[(queue < 0) | (queue >= tasks)][:1].tolist():
                    yield Finding(
                        "structure", f"it is in the {name} queue, but there is no such task", rank, task
                    )
            for ids in (np.where(columns.waits == NO_WAIT, 0, columns.waits), columns.signals):
                for task in np.flatnonzero(ids >= events)[:1].tolist():
                    yield Finding("structure", "the event has no threshold", rank, task, int(ids[task]))
            destinations = self._compute_destinations(rank)
            for task in np.flatnonzero(destinations >= self.ep)[:1].tolist():
                message = (
                    f"the put goes to rank {destinations[task]} of a job of {self.ep}: an image is missing, "
                    "or ep does not divide all_expert_num"
                )
                yield Finding("structure", message, rank, task, int(columns.signals[task]))
