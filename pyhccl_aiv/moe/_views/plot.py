"""Draws one rank's operator graph above the timeline of its workers."""

from collections import defaultdict
from itertools import combinations

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Patch, Rectangle

from .._schedules.job import RankColumns
from .._schedules.schedule import Operator
from .summary import format_id_range
from .timeline import Timeline

# Okabe and Ito's palette for colour-blind readers, reordered so that adjacent operators differ most.
_PALETTE = ["#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#0072B2", "#D55E00", "#999999"]
_LINE_COLOR = "#444444"
_BOX_WIDTH, _BOX_HEIGHT = 0.62, 0.78  # As fractions of a column and a row.
_COLUMN_INCHES, _ROW_INCHES, _TIMELINE_INCHES = 2.1, 0.8, 5.0

_Edge = tuple[Operator, Operator]
_Position = tuple[int, int]  # Column and row.


def plot_schedule(timeline: Timeline, rank: int) -> Figure:
    job = timeline.job
    columns = job.ranks[rank]
    colors = [_PALETTE[i % len(_PALETTE)] for i in range(len(columns.operators) - 1)] + [_LINE_COLOR]
    edges = _infer_edges(columns)
    positions = _compute_positions(columns.operators, edges)
    depths, rows = (len(set(values)) for values in zip(*positions.values(), strict=True))
    heights = (_ROW_INCHES * rows, _TIMELINE_INCHES)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 10}):
        size = (max(13, _COLUMN_INCHES * depths), sum(heights) + 1.5)
        figure = Figure(figsize=size, dpi=120, layout="constrained")
        graph_axes, time_axes = figure.subplots(2, height_ratios=heights)
        figure.suptitle(f"MoE-FFN schedule of rank {rank} of {job.ep}", weight="bold")
        for op, color in zip(columns.operators, colors, strict=True):
            _draw_operator(graph_axes, op, format_id_range(columns.waits[op.span]), positions[op], color)
        for before, after in edges:
            _draw_arrow(graph_axes, positions[before], positions[after])
        graph_axes.set(xlim=(-0.4, depths - 0.6), ylim=(rows - 0.5, -0.5))
        graph_axes.set_title("Operators, and the events they await", loc="left")
        graph_axes.set_axis_off()
        _draw_timeline(time_axes, timeline, rank, colors)
        figure.supxlabel(f"Simulated, not measured. Assumes {timeline.costs}.", size=10, color=_LINE_COLOR)
    return figure


def _infer_edges(columns: RankColumns) -> list[_Edge]:
    """An image stores no edges, so they are inferred from the events that operators signal and await."""
    pairs = combinations(columns.operators, 2)
    return [(a, b) for a, b in pairs if np.isin(columns.waits[b.span], columns.signals[a.span]).any()]


def _compute_positions(operators: list[Operator], edges: list[_Edge]) -> dict[Operator, _Position]:
    """One column per depth. An operator reserves its row for its arrows; long arrows go lowest."""
    depth = dict.fromkeys(operators, 0)
    for before, after in edges:
        depth[after] = max(depth[after], depth[before] + 1)
    column_range = {
        op: range(depth[op], max((depth[b] for a, b in edges if a is op), default=depth[op] + 1))
        for op in operators
    }
    occupied: defaultdict[int, set[int]] = defaultdict(set)
    positions = {}
    for op in sorted(operators, key=lambda op: len(column_range[op])):
        row = min(set(range(len(operators))).difference(*(occupied[column] for column in column_range[op])))
        for column in column_range[op]:
            occupied[column].add(row)
        positions[op] = (depth[op], row)
    return positions


def _draw_operator(axes: Axes, op: Operator, awaited: str, position: _Position, color: str) -> None:
    x, y = position
    corner = (x - _BOX_WIDTH / 2, y - _BOX_HEIGHT / 2)
    axes.add_patch(Rectangle(corner, _BOX_WIDTH, _BOX_HEIGHT, facecolor=(color, 0.3), edgecolor=color, lw=2))
    tasks = f"{len(op.task_ids)} task{'s' * (len(op.task_ids) > 1)}"
    axes.text(x, y, f"{op.name}\n{tasks}\nawaits {awaited}", ha="center", va="center", size=9)


def _draw_arrow(axes: Axes, start: _Position, end: _Position) -> None:
    (x0, y0), (x1, y1) = start, end
    # A branch that ends early runs along its own row, then turns into the underside of its target.
    turns = y0 > y1 and x1 - x0 > 1
    arrow = FancyArrowPatch(
        (x0 + _BOX_WIDTH / 2, y0),
        (x1, y1 + _BOX_HEIGHT / 2) if turns else (x1 - _BOX_WIDTH / 2, y1),
        arrowstyle="-|>",
        connectionstyle="angle,angleA=0,angleB=90,rad=12" if turns else "arc3",
        mutation_scale=12,
        color=_LINE_COLOR,
    )
    axes.add_patch(arrow)


def _draw_timeline(axes: Axes, timeline: Timeline, rank: int, colors: list[str]) -> None:
    job, entries = timeline.job, timeline.job.get_entry_slice(rank)
    unit, scale = ("ms", 1e-3) if timeline.total_us >= 2000 else ("µs", 1.0)
    start, end = timeline.start_us[entries] * scale, timeline.end_us[entries] * scale
    worker, task = job.worker[entries] % job.workers_per_rank, job.task[entries]
    gap = job.cores / 12
    lane = worker + gap * (worker >= job.cores)
    bars = np.stack([[start, lane - 0.42], [end, lane - 0.42], [end, lane + 0.42], [start, lane + 0.42]])
    # The outline separates tasks, but would hide a narrow bar.
    outline = np.where(end - start > timeline.total_us * scale / 250, 0.4, 0)
    handles = []
    for op, color in zip(job.ranks[rank].operators, colors, strict=True):
        own = (task >= op.task_ids.start) & (task < op.task_ids.stop)
        corners = list(bars.transpose(2, 0, 1)[own])
        axes.add_collection(
            PolyCollection(corners, facecolors=color, edgecolors="white", linewidths=outline[own])
        )
        handles.append(Patch(color=color, label=op.name))
    middle, (cube, vector) = (job.cores - 1) / 2, timeline.compute_utilization(rank)
    labels = [
        f"{job.cores} cube\nworkers\n{cube:.0%} busy",
        f"{job.cores} vector\nworkers\n{vector:.0%} busy",
    ]
    axes.set_yticks([middle, middle + job.cores + gap], labels)
    axes.tick_params(axis="y", length=0)
    axes.set(
        xlim=(0, timeline.total_us * scale * 1.01), ylim=(2 * job.cores + gap, -1), xlabel=f"Time ({unit})"
    )
    axes.set_title("Workers, one to a line; white is waiting or finished", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
