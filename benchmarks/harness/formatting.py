"""Sizes and times as the tables show them."""


def format_size(size: int) -> str:
    return f"{size / 2**20:.3g}M" if size >= 2**20 else f"{size / 1024:.3g}K" if size >= 1024 else str(size)


def format_time(time: float) -> str:
    return f"{float(format(time, '.3g')):g}"
