"""Golden values from HCCL's own launcher and executors."""

import json

import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import launcher
from pyhccl_aiv._core import dtypes
from tests.support import VECTOR_DIRECTORY

VECTORS = json.loads((VECTOR_DIRECTORY / "launcher.json").read_text())
DATA_BUFFERS = {"ccl_in": "ccl", "aiv_data": "data", "user_input": "input", "scratch": "scratch"}
MASS_ARGS = [
    "buffersIn",
    "buffersOut",
    "bufferSize",
    "headCounterAddr",
    "tailCounterAddr",
    "addOneAddr",
    "isEnableCounter",
]


def test_kernel_table_matches_hccl():
    ours = [
        {
            "name": kernel.name,
            "binary": kernel.binary,
            "cmd_type": kernel.stub_key >> 40,
            "dtype": kernel.data_type.code,
            "args_type": kernel.args_type,
            "stub_key": kernel.stub_key,
            "op": kernel.op,
            "dtype_name": kernel.dtype.name,
        }
        for kernel in aiv.kernels()
    ]
    assert ours == VECTORS["kernels"]["table"]
    for row in ours:
        assert launcher.stub_key(row["op"], row["dtype_name"], row["args_type"]) == row["stub_key"]
        assert launcher.find_kernel(row["stub_key"]).name == row["name"]
    assert all(entry.itemsize == entry.numpy.itemsize for entry in dtypes.DATA_TYPES)


@pytest.mark.parametrize("layout", launcher.LAYOUTS, ids=lambda layout: layout.name)
def test_struct_layout_matches_hccl(layout):
    golden = VECTORS["structs"]["layouts"][layout.name]
    ours = [(m.name, m.offset, m.itemsize * (m.entries or 1)) for m in layout.members.values()]
    if layout.name == "AivKernelArgsV3":
        words, ours = ours[: len(MASS_ARGS)], ours[len(MASS_ARGS) :]
        assert [name for name, _, _ in words] == MASS_ARGS
        ours.insert(0, ("massArgs", 0, sum(size for _, _, size in words)))
    assert layout.size == golden["sizeof"]
    assert ours == [(f["name"].removeprefix("extraArgs."), f["offset"], f["size"]) for f in golden["fields"]]


@pytest.mark.parametrize("case", VECTORS["timeouts"]["cases"], ids=lambda case: f"{case['seconds']}s")
def test_timeout_matches_hccl(case, monkeypatch):
    if case["env_set"]:
        monkeypatch.setenv("HCCL_EXEC_TIMEOUT", str(case["seconds"]))
    seconds = case["seconds"] if case["set_by_config"] else None

    def get_timeout_us():
        if case["interval_us"] is not None:
            return launcher.timeout_us(seconds, step_us=case["interval_us"])
        launcher.register(runtime="mock")
        with aiv.mock.fail("aclrtGetOpTimeOutInterval", 507000):
            return launcher.timeout_us(seconds, runtime="mock")

    if case["right_us"] is not None:
        assert get_timeout_us() == case["right_us"]
    elif case["right_error"] == "HCCL_E_PARA":
        with pytest.raises(ValueError, match="timeout"):
            get_timeout_us()
    else:
        with pytest.raises(aiv.HcclError, match="aclrtGetOpTimeOutInterval") as raised:
            get_timeout_us()
        assert raised.value.code == 15


def explain(given):
    call = dict(given)
    del call["aiv_only"]
    return aiv.explain(
        device=call.pop("dev_type"),
        size=call.pop("rank_size"),
        servers=call.pop("server_num"),
        graph_mode=call.pop("mode") == "graph",
        cores=call.pop("core_limit"),
        buffer_size=call.pop("ccl_buffer_bytes"),
        **call,
    )


def select_cases(*outcomes):
    cases = VECTORS["launch_plans"]["cases"]
    chosen = [case for case in cases if case["expect"].get("limit", case["expect"]["outcome"]) in outcomes]
    assert chosen
    return [pytest.param(case["input"], case["expect"], id=case["id"]) for case in chosen]


@pytest.mark.parametrize(("given", "expect"), select_cases("launch"))
def test_plan_matches_hccl(given, expect, request):
    deviates = request.node.callspec.id == "plan-13"
    if deviates:  # HCCL's two blocks per peer make a later all_reduce hang.
        expect = expect | {"num_blocks": 24, "fields": expect["fields"] | {"numBlocks": 24}}
    size, rank = given["rank_size"], given["rank"]
    data, flags = [0x1000 + i for i in range(size)], [0x2000 + i for i in range(size)]
    unbound = explain(given)
    launch = unbound.with_addresses(input=1, output=2, data=data, flags=flags, info=3, counters=(4, 5, 6))

    assert (launch.deviation is not None) == deviates
    kernel = launch.kernel
    assert (kernel.name, kernel.args_type, kernel.layout.name, len(launch.args), launch.num_blocks) == tuple(
        expect[key] for key in ("kernel", "args_type", "args_struct", "args_size", "num_blocks")
    )
    assert launch.data_buffer == DATA_BUFFERS[expect["data_buffer"]]
    assert launch.cross_node == (expect["addressing"] == "comm_info")
    values = expect["fields"] | expect.get("extra_args", {})
    values |= dict.fromkeys(expect.get("unread_by_kernel", []), 255)
    assert unbound.args == launcher.pack(kernel, **values)
    assert launch.args == launcher.pack(
        kernel,
        **values,
        input=1,
        output=2,
        buffersIn=[data[rank]] if launch.cross_node else data,
        buffersOut=[flags[rank], 3] if launch.cross_node else flags,
        headCounterAddr=4,
        tailCounterAddr=5,
        addOneAddr=6,
    )
    assert {name: launch.fields[name] for name in values} == values


@pytest.mark.parametrize(("given", "expect"), select_cases("policy"))
def test_call_above_hccl_size_policy_is_planned(given, expect):
    assert explain(given).kernel.op == given["op"]


@pytest.mark.parametrize(("given", "expect"), select_cases("hard", "error"))
def test_call_above_hccl_hard_limit_is_declined(given, expect):
    with pytest.raises(aiv.UnsupportedError) as raised:
        explain(given)
    # HCCL finds out that it lacks a kernel only when it looks it up (15); we reject when we plan (5).
    assert raised.value.code == (1 if expect.get("hccl_result") == 1 else 5)
