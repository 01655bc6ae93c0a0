"""The options of a communicator, and the device on which they put each rank."""

import math
import os
from dataclasses import dataclass, field

from .. import _runtime as runtimes
from .._core.devices import ASCEND_910_93, ASCEND_910B, MAX_RANKS, parse_device
from .._core.settings import Settings, resolve_settings
from .._core.validation import validate_integer


@dataclass(frozen=True)
class Placement:
    """The device index of one rank and, on the mock, the device type and server that it emulates."""

    device_index: int
    device: str | None = None
    server: int = 0


@dataclass(frozen=True)
class Options:
    """The validated keyword arguments of `init` and `spawn`. None selects the default."""

    timeout: float | None = None
    runtime: str = "auto"
    buffer_size: int | None = None
    deterministic: bool | None = None
    device: str | None = None
    servers: int | None = None

    settings: Settings = field(init=False, repr=False, compare=False)
    chosen_runtime: runtimes.Runtime = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.device is not None:
            object.__setattr__(self, "device", parse_device(self.device).name)
        if self.servers is not None:
            object.__setattr__(self, "servers", validate_integer("servers", self.servers, 1, MAX_RANKS))
        requires_mock = self.device is not None or self.servers is not None
        object.__setattr__(
            self, "settings", resolve_settings(self.timeout, self.buffer_size, self.deterministic)
        )
        object.__setattr__(
            self, "chosen_runtime", runtimes.select_runtime(self.runtime, requires_mock=requires_mock)
        )

    def validate_size(self, size: int) -> None:
        """Raises `ValueError` if `size` ranks do not fit the device type and server count."""
        if not 1 <= size <= MAX_RANKS:
            raise ValueError(f"a job has from 1 to {MAX_RANKS} ranks, not {size}")
        self._select_topology(size)

    def get_placement(self, rank: int, size: int, local_rank: int) -> Placement:
        """Returns the placement of `rank`, whose index on its host is `local_rank`."""
        if self.chosen_runtime.name == "cann":
            # A launcher may make a different single device visible to each rank.
            sees_one_device = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").strip().isdigit()
            return Placement(0 if sees_one_device else local_rank)
        device, servers = self._select_topology(size)
        server = rank * servers // size
        return Placement(rank - math.ceil(server * size / servers), device, server)

    def _select_topology(self, size: int) -> tuple[str, int]:
        """Returns the device type and server count: those requested, or else the smallest that fit `size`."""
        fits_910b = size <= ASCEND_910B.ranks_per_server and self.servers in (None, 1)
        device = parse_device(self.device) if self.device else ASCEND_910B if fits_910b else ASCEND_910_93
        if device == ASCEND_910B and not fits_910b:
            raise ValueError(
                f"device='910B' supports at most 8 ranks on one server, but size={size} and "
                f"servers={self.servers or 1}: use device='910_93'"
            )
        min_servers = math.ceil(size / device.ranks_per_server)
        servers = self.servers or min_servers
        if not min_servers <= servers <= size:
            raise ValueError(
                f"servers={servers} is out of range for size={size} on device={device.name!r} (at most "
                f"{device.ranks_per_server} ranks per server): expected {min_servers} <= servers <= {size}"
            )
        return device.name, servers
