"""A directory of images, one for each rank, under hyper-parallel's file names."""

import mmap
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from .image_layout import BytesLike, LayoutName
from .image_reader import detect_layout, from_image
from .schedule import Schedule

type StrPath = str | os.PathLike[str]

_FILE_NAME = "runtime_config_input_rank_{}.bin"
_FILE_PATTERN = re.compile(r"runtime_config_input_rank_(0|[1-9][0-9]*)\.bin")


def save_images(directory: StrPath, ep: int, build_image: Callable[[int], BytesLike]) -> list[Path]:
    """Writes `build_image(rank)` for each rank. No file is replaced until all have been written in full."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if stale := [rank for rank in _list_ranks(directory) if rank >= ep]:
        raise ValueError(
            f"{directory} holds {_FILE_NAME.format(stale[0])} from a job of more than {ep} ranks; "
            "remove that job's images or choose another directory"
        )
    paths = [directory / _FILE_NAME.format(rank) for rank in range(ep)]
    if blocked := [path for path in paths if path.is_dir()]:
        raise IsADirectoryError(f"cannot write {blocked[0]}: it is a directory")
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=directory) as staging:
        for rank, path in enumerate(paths):
            try:
                Path(staging, path.name).write_bytes(build_image(rank))
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        for path in paths:
            Path(staging, path.name).replace(path)
    return paths


def load_image(path: StrPath) -> Schedule:
    """Reads the schedule in an image file of either layout.

    Raises:
        ValueError: As in `from_image`, with the path.
        OSError: If the file cannot be read.
    """
    return _parse_file(path, from_image)


def read_layout_name(path: StrPath) -> LayoutName:
    return _parse_file(path, detect_layout).name


def _parse_file[Result](path: StrPath, parse: Callable[[BytesLike], Result]) -> Result:
    """Maps the file, so that a large one of another kind is rejected without being read."""
    with open(path, "rb") as file:
        is_empty = not os.fstat(file.fileno()).st_size  # An empty file cannot be mapped.
        contents = memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    try:
        return parse(contents)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def load_images(directory: StrPath) -> list[Schedule]:
    """Reads every `runtime_config_input_rank_<i>.bin` in `directory`.

    Returns:
        The schedules, in rank order.

    Raises:
        FileNotFoundError: If there is no image, or a rank before the last has none.
        ValueError: As in `load_image`.
    """
    return [load_image(path) for path in list_image_paths(directory)]


def list_image_paths(directory: StrPath) -> list[Path]:
    """Returns each rank's file, for callers that need only one schedule in memory at a time."""
    directory = Path(directory)
    ranks = _list_ranks(directory)
    first_missing = min(set(range(len(ranks) + 1)) - set(ranks))
    if not ranks or first_missing < len(ranks):
        raise FileNotFoundError(f"{directory} has no {_FILE_NAME.format(first_missing)}")
    return [directory / _FILE_NAME.format(rank) for rank in ranks]


def _list_ranks(directory: Path) -> list[int]:
    return sorted(
        int(match[1]) for path in directory.iterdir() if (match := _FILE_PATTERN.fullmatch(path.name))
    )
