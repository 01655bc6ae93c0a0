"""The plot of `bench --plot`."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ._output import format_size
from ._sweep import Report

_MARKERS = "osD^v<>PX"


def plot_report(report: Report) -> Figure:
    figure = Figure(figsize=(12, 4.8), dpi=120, layout="constrained")
    figure.suptitle(f"{report.dtype} on {report.describe()}", weight="bold")
    times, bandwidths = figure.subplots(1, 2)
    for op, marker in zip(dict.fromkeys(row.collective for row in report.rows), _MARKERS, strict=False):
        rows = [row for row in report.rows if row.collective == op]
        sizes = [row.size for row in rows]
        times.plot(sizes, [row.time_us for row in rows], marker=marker, markersize=5, label=op)
        bandwidths.plot(sizes, [row.busbw for row in rows], marker=marker, markersize=5)

    times.set(yscale="log", ylabel="Time per call (µs)")
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=99))
    times.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    times.yaxis.set_minor_formatter(NullFormatter())
    bandwidths.set(ylabel="Bus bandwidth (GB/s)", ylim=(0, None))
    for axes in (times, bandwidths):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("Size")
        axes.tick_params(axis="x", labelrotation=40)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(int(size))))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure
