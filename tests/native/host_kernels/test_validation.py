"""The kernels accept whatever HCCL or our planner launches, and never crash on anything else."""

import contextlib
import itertools
import json
import random

import pytest

import pyhccl_aiv as aiv
from tests.native.host_kernels.raw_device import PRELOAD, GiB, KiB, MiB
from tests.native.host_kernels.raw_probe import Probe, count_user_elements
from tests.support import VECTOR_DIRECTORY
from tests.support.processes import RemoteObject

VECTORS = json.loads((VECTOR_DIRECTORY / "launcher.json").read_text())
HCCL_LAUNCHES = {
    case["id"]: case["expect"] for case in VECTORS["launch_plans"]["cases"] if "kernel" in case["expect"]
}
OPS = sorted({kernel.op for kernel in aiv.kernels()})
THRESHOLDS = [size * KiB for size in (28, 112, 190, 380, 512, 570, 700, 760)]
THRESHOLDS += [size * MiB for size in (1, 2, 8, 16)]


@pytest.mark.parametrize("launch", HCCL_LAUNCHES.values(), ids=HCCL_LAUNCHES)
def test_hccl_launch_is_accepted(probe, launch):
    kernel = aiv.launcher.find_kernel(launch["kernel"])
    members = {name: int(v) if isinstance(v, bool) else v for name, v in launch["fields"].items()}
    fields = aiv.launcher.unpack(kernel.layout.pack(members | launch.get("extra_args", {})))
    data_buffer, cross_node = launch["data_buffer"].removeprefix("user_"), launch["addressing"] == "comm_info"
    assert probe.call("try_launch", kernel.name, fields, data_buffer, cross_node) is None


def create_random_call(rng, op):
    device = rng.choice(["910B", "910_93", "910_93"])
    size = rng.randint(2, 8 if device == "910B" else rng.choice([16, 16, 16, 50, 200, 768]))
    if op == "all_to_all_vc":
        size = min(size, 40)
    rank = rng.randrange(size)
    data_type = rng.choice(aiv.kernels(op)).data_type
    sizes = [
        rng.choice(THRESHOLDS),
        rng.choice(THRESHOLDS) // size,
        int(2 ** rng.uniform(0, 33)),
        rng.randrange(7 * GiB),
    ]
    count = max(rng.choice(sizes) // data_type.itemsize + rng.randint(-1, 1), 0)

    def counts():
        return [rng.choice([0, count, rng.randint(0, count)]) for _ in range(size)]

    def displs(lengths):
        starts, end = [0] * size, 0
        for peer in rng.sample(range(size), size):
            starts[peer] = end + rng.choice([0, 7])
            end = starts[peer] + lengths[peer]
        return starts

    sent, received = counts(), counts()
    received[rank] = sent[rank]
    if op == "all_to_all_v":
        call = {"send_counts": sent, "send_displs": displs(sent)}
        call |= {"recv_counts": received, "recv_displs": displs(received)}
    elif op == "all_to_all_vc":
        call = {"send_count_matrix": [counts() for _ in range(size)]}
    elif op.endswith("_v"):
        call = {"counts": sent, "displs": displs(sent)}
    else:
        call = {"count": count} | ({"root": rng.randrange(size)} if op == "broadcast" else {})
    return call | {
        "op": op,
        "dtype": data_type.name,
        "size": size,
        "rank": rank,
        "device": device,
        "servers": 1 if device == "910B" else max(-(-size // 16), rng.choice([1, 1, 2])),
        "cores": rng.choice([48, 40, rng.randint(1, 48)]),
        "buffer_size": rng.choice([1, 8, 36, 200]) * MiB,
        "deterministic": rng.choice([0, 0, 1, 1, 2]),
        "graph_mode": rng.random() < 0.4,
    }


def generate_planned_calls(op, release="9.1-late"):
    """Endless pairs of a call that the planner supports, and the size of its largest buffer."""
    rng = random.Random(op)
    while True:
        call = create_random_call(rng, op)
        with contextlib.suppress(aiv.UnsupportedError):
            plan = aiv.explain(**call, release=release)
            elements = max(*count_user_elements(plan.fields, plan.kernel.op), plan.fields.get("maxCount", 0))
            yield call, elements * plan.kernel.data_type.itemsize


def check_planned_calls(probe, calls):
    for call, user_bytes in calls:
        if user_bytes <= 256 * MiB:
            assert probe.call("try_plan", call, {"cores": call["cores"]}) is None, call
        else:  # Addresses are mapped last, so this shows that it passed every limit.
            assert "put is 0x0" in probe.call("try_plan_without_buffers", call), call


@pytest.mark.parametrize("op", OPS)
def test_planned_launch_is_accepted(probe, op):
    check_planned_calls(probe, itertools.islice(generate_planned_calls(op), 300))


@pytest.mark.parametrize("release", ["8.5", "9.0", "9.1-early-102", "9.2"])
def test_planned_launch_is_accepted_on_other_releases(release):
    ops = [op for op in OPS if op != "broadcast" or release == "9.2"]
    with RemoteObject(Probe, release, preload=PRELOAD) as probe:
        for op in ops:
            check_planned_calls(probe, itertools.islice(generate_planned_calls(op, release), 60))


@pytest.mark.parametrize("op", OPS)
def test_damaged_arguments_never_crash(probe, op):
    small = (
        call for call, user_bytes in generate_planned_calls(op) if call["size"] <= 20 and user_bytes <= MiB
    )
    outcomes = []
    for seed, call in enumerate(itertools.islice(small, 8)):
        outcomes += probe.call("fuzz", call, seed, rounds=250)
    assert 100 < outcomes.count(None) < len(outcomes) - 100
    assert not [fault for fault in outcomes if fault and "gave no reason" in fault]
