"""Inspects kernels and launches without a device or ranks."""

from ..launcher import Kernel, Launch, kernels
from .planning import PlannedLaunch, explain

__all__ = ["Kernel", "Launch", "PlannedLaunch", "explain", "kernels"]
