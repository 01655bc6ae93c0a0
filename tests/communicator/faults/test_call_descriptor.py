"""The call descriptor that Python layers send over their own transports."""

import numpy as np
import pytest

from pyhccl_aiv._core import call_descriptor
from pyhccl_aiv._core.call_descriptor import describe_call, describe_rejection


def find_mismatch(*descriptors):
    encoded = [descriptor.to_bytes() for descriptor in descriptors]
    assert {len(entry) for entry in encoded} == {call_descriptor.DESCRIPTOR_BYTES}
    message = call_descriptor.find_mismatch(encoded)
    assert message == call_descriptor.find_mismatch([entry.rstrip(b"\0") for entry in encoded])
    assert (message is None) == (len({descriptor.fingerprint for descriptor in descriptors}) == 1)
    return message


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            {"n": 1, "dtype": np.dtype("f4")},
            {"n": 1, "dtype": "int32"},
            "dtype=float32, but rank 2 with dtype=int32",
        ),
        ({"limit": None}, {"limit": 7.5}, "with limit=None, but rank 2 with limit=7.5"),
        ({"shape": (3,)}, {"shape": [3, 1]}, "with shape=(3,), but rank 2 with shape=(3, 1)"),
        ({"counts": [0] * 20}, {"counts": [0] * 19 + [4]}, "with counts[19]=0, but rank 2 with counts[19]=4"),
        ({"counts": [0] * 20}, {"counts": [0] * 21}, "with len(counts)=20, but rank 2 with counts[20]=0"),
        ({"counts": [0] * 99}, {"counts": [0] * 98 + [4]}, "with counts[72:] of hash"),
        ({"n": 1}, {"root": 0, "n": 1}, "without root, but rank 2 with root=0"),
        ({"name": "和" * 99}, {"name": "x" + "和" * 99}, "but rank 2 with name=x和"),
    ],
)
def test_mismatch_message_names_both_ranks_the_field_and_both_values(first, second, expected):
    message = find_mismatch(*(describe_call("reduce", **fields) for fields in (first, first, second)))
    assert message.startswith("rank 0 called reduce with")
    assert expected in message


def test_equal_calls_have_equal_bytes_and_no_mismatch():
    first, second = describe_call("reduce", shape=(2, 3)), describe_call("reduce", shape=[2, 3])
    assert first.to_bytes() == second.to_bytes()
    assert find_mismatch(first, second) is None


def test_different_operations_are_reported_before_fields():
    message = find_mismatch(describe_call("reduce", n=1), describe_call("gather", n=2))
    assert message.startswith("rank 0 called reduce, but rank 1 called gather.")


def test_rejection_is_quoted_unless_every_rank_rejected():
    message = find_mismatch(
        describe_call("reduce"), describe_call("gather"), describe_rejection("x is empty")
    )
    assert message.startswith("rank 2 rejected the call: x is empty. However, rank 0 called reduce.")
    assert find_mismatch(describe_rejection("x is empty"), describe_rejection("和" * 999)) is None


def test_checksums_match_only_for_equal_calls_and_consistent_counts():
    def checksums_match(operations, send_counts, recv_counts):
        rows = enumerate(zip(operations, send_counts, recv_counts, strict=True))
        terms = [
            call_descriptor.compute_checksum(describe_call(name), rank, 3, *row)
            for rank, (name, *row) in rows
        ]
        return call_descriptor.checksums_match(sum(terms))

    send_counts = np.arange(9).reshape(3, 3).tolist()
    recv_counts = np.transpose(send_counts).tolist()
    assert checksums_match("aaa", send_counts, recv_counts)
    assert call_descriptor.find_count_mismatch(send_counts, recv_counts) is None
    assert not checksums_match("aba", send_counts, recv_counts)
    recv_counts[2][1] = 0
    assert not checksums_match("aaa", send_counts, recv_counts)
    message = call_descriptor.find_count_mismatch(send_counts, recv_counts, "elements")
    assert message == "rank 1 sends 5 elements to rank 2, which expects 0."


def test_invalid_descriptors_raise_value_error():
    with pytest.raises(ValueError, match="at most 10 fields, not 11"):
        describe_call("reduce", **dict.fromkeys("abcdefghijk"))
    with pytest.raises(ValueError, match="more than 23 bytes"):
        describe_call("reduce", **{"n" * 24: 1})
    for encoded in (b"\xff" * 1024, bytes(1025)):
        with pytest.raises(ValueError, match="not a call descriptor"):
            call_descriptor.find_mismatch([encoded])
