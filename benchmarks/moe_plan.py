"""Times planning and verifying a large MoE-FFN schedule against their targets.

Run it as `python benchmarks/moe_plan.py`. It needs about 600 MB of memory.
"""

import time
from collections.abc import Callable

from pyhccl_aiv import moe

TOPOLOGY = {"tp": 1, "ep": 32, "seq_size": 4096, "all_expert_num": 256, "top_k": 8}
RANKS = range(TOPOLOGY["ep"])
MAX_BUILD_RATIO = 2.0
MAX_VERIFY_SECONDS = 2.0
REPEATS = 5


def measure_cpu_seconds(work: Callable[[], object]) -> float:
    """The result is held until the clock has been read, so freeing it is not counted."""
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    del result
    return seconds


def build_images() -> list[bytearray]:
    plan = moe.plan(**TOPOLOGY)
    return [plan.image(rank) for rank in RANKS]


def format_outcome(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    image = moe.plan(**TOPOLOGY).image(0)
    works = [lambda: [bytes(image) for _ in RANKS], build_images, lambda: moe.plan(**TOPOLOGY).verify()]
    rounds = [[measure_cpu_seconds(work) for work in works] for _ in range(REPEATS)]
    copy, build, verify = map(min, zip(*rounds, strict=True))

    print(f"Forward plan of {TOPOLOGY}; CPU time, best of {REPEATS}")
    print(f"copy one image {len(RANKS)} times  {copy:6.3f} s")
    print(
        f"plan and build {len(RANKS)} images {build:6.3f} s  {build / copy:.2f}x the copies; "
        f"target at most {MAX_BUILD_RATIO:g}x: {format_outcome(build <= MAX_BUILD_RATIO * copy)}"
    )
    print(
        f"plan and verify          {verify:6.3f} s  "
        f"target under {MAX_VERIFY_SECONDS:g} s: {format_outcome(verify < MAX_VERIFY_SECONDS)}"
    )


if __name__ == "__main__":
    main()
