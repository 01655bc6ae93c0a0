"""The SwiGLU sharding rule, against SwiGLU on the whole array."""

import numpy as np
import pytest

from pyhccl_aiv import moe

MESH = {"dp": 2, "tp": 3}


def swiglu(x, axis):
    gate, up = np.split(x, 2, axis)
    return gate / (1 + np.exp(-gate)) * up


@pytest.mark.parametrize(
    ("tensor_map", "axis", "shape", "local_shape", "shards"),
    [
        ((None, None), {}, (12, 12), (12, 12), 1),
        (("dp", None), {}, (12, 12), (6, 12), 1),
        (("dp", "tp"), {"axis": 1}, (12, 12), (6, 4), 3),
        (("dp", "tp"), {"axis": -2}, (6, 24), (3, 8), 2),
        (("dp", "tp"), {"axis": 1, "dim": 0}, (6, 24), (3, 8), 2),
        ((None, ("tp", "dp")), {"dim": -1}, (12, 12), (12, 2), 6),
    ],
)
def test_output_keeps_the_layout_and_halves_the_axis(tensor_map, axis, shape, local_shape, shards):
    result = moe.swiglu_sharding(moe.Layout(MESH, tensor_map), (12, 24), **axis)
    assert result.layout == moe.Layout(MESH, tensor_map)
    assert (result.shape, result.local_shape, result.shards) == (shape, local_shape, shards)
    assert result.needs_pairing == (shards > 1)


def test_other_axes_may_be_uneven():
    layout = moe.Layout({0: 4}, (0, None))
    shapes = [moe.swiglu_sharding(layout, (5, 8), coordinate={0: i}).local_shape for i in range(4)]
    assert shapes == [(2, 4), (2, 4), (1, 4), (0, 4)]


@pytest.mark.parametrize(
    ("layout", "shape", "axis", "message"),
    [
        (moe.Layout(MESH, (None, None), partial=["tp"]), (4, 8), -1, r"cannot be partial.*\['tp'\]"),
        (moe.Layout(MESH, (None, None)), (4, 8), 2, "from -2 to 1, not 2"),
        (moe.Layout(MESH, (None, None)), (4, 8), -3, "from -2 to 1, not -3"),
        (moe.Layout(MESH, (None, None)), (4, 7), -1, "even size.*not 7"),
        (moe.Layout(MESH, (None, "dp")), (4, 6), -1, "2 shards that cannot each be halved"),
        (moe.Layout(MESH, (None, ("dp", "tp"))), (4, 8), -1, "multiple of 12"),
        (moe.Layout(MESH, (None,)), (4, 8), -1, "layout's 1 axes"),
        (moe.Layout(MESH, ()), (), -1, "no axes"),
    ],
)
def test_input_that_cannot_be_halved_is_rejected(layout, shape, axis, message):
    with pytest.raises(ValueError, match=message):
        moe.swiglu_sharding(layout, shape, axis)


@pytest.mark.parametrize("axis", [1.0, "1", True, None])
def test_axis_must_be_an_integer(axis):
    with pytest.raises(TypeError, match="axis must be an integer"):
        moe.swiglu_sharding(moe.Layout(MESH, (None, None)), (4, 8), axis)


@pytest.mark.parametrize(
    ("tensor_map", "message"), [(("ep",), "unknown mesh axis"), (("dp", "dp"), "more than once")]
)
def test_layout_uses_each_mesh_axis_at_most_once(tensor_map, message):
    with pytest.raises(ValueError, match=message):
        moe.Layout(MESH, tensor_map)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shards", [2, 3, 6])
def test_only_interleaved_shards_give_the_unsharded_result(shards, axis):
    def sharded(x):
        return np.concatenate([swiglu(shard, axis) for shard in np.split(x, shards, axis)], axis)

    x = np.random.default_rng(0).normal(size=(12, 24, 36))
    paired = moe.interleave_gate_up(x, shards, axis)
    np.testing.assert_allclose(sharded(paired), swiglu(x, axis))
    assert not np.allclose(sharded(x), swiglu(x, axis))
    np.testing.assert_array_equal(moe.deinterleave_gate_up(paired, shards, axis), x)
