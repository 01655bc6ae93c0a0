"""The communicator, and what a job's bootstrap needs in order to create one."""

import importlib
from typing import cast

from .._native import communicator as _native
from .._native.communicator import ControlBlock, create_memory_file, set_default
from .callbacks import register_callbacks
from .communicator import CallRecord, Communicator, close_all, connect
from .graph import Graph
from .options import Options

__all__ = [
    "CallRecord",
    "Communicator",
    "ControlBlock",
    "Graph",
    "Options",
    "close_all",
    "connect",
    "create_memory_file",
    "get_default",
    "set_default",
]

# It connects launches to `logging`. An import statement would never run under `-X lazy_imports=all`.
importlib.import_module("..launcher", __name__)
register_callbacks()


def get_default() -> Communicator | None:
    """Returns the communicator that the package-level collectives use, or None if there is none."""
    return cast("Communicator | None", _native.get_default())
