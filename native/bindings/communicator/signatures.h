// The parameters and docstrings of the collectives. Each docstring starts with the signature that `inspect`
// reads.
#pragma once

#include "bindings/communicator/arguments.h"

// clang-format off
#define AIV_DOC_OP "\n    op: `\"sum\"`, `\"prod\"`, `\"max\"`, `\"min\"` or `\"avg\"`."
#define AIV_DOC_ASYNC "\n    async_op: If true, return a `Work` at once. Its `wait` returns the result.\n"
#define AIV_DOC_OUT \
  "\n    out: Array that receives the result, with the dtype of `x`. It may overlap `x`, be flat, or stack the" \
  "\n        ranks on a leading axis. By default a new array is returned, which is differentiable if `x`" \
  "\n        requires grad."
#define AIV_DOC_UNEVEN_OUT AIV_DOC_OUT " `out` may have more rows than the result; they are left unchanged."
#define AIV_DOC_FAILURES \
  "\n    MismatchError: If a peer makes a different call, or rejects this one." \
  "\n    PeerLostError: If a peer exits, aborts or closes before it completes the call." \
  "\n    CollectiveTimeout: If a peer does not make the call within the timeout."
#define AIV_DOC_RAISES(value_errors) \
  "\n\nRaises:" \
  "\n    TypeError: If an argument has an unsupported type or dtype." \
  "\n    ValueError: If " value_errors AIV_DOC_FAILURES

namespace aiv::bindings {

inline constexpr Signature kSignatures[] = {
{Operation::AllToAllV, 2, 3, 7, {kX, kSendCounts, kRecvCounts, kOut, kSendDispls, kRecvDispls, kAsyncOp},
 "all_to_all_v",
 "all_to_all_v($self, /, x, send_counts, recv_counts=None, *, out=None, send_displs=None, recv_displs=None, "
 R"(async_op=False)
--

Sends `send_counts[j]` rows of `x` to rank j, and receives rows from every rank.

Args:
    x: Array of shape [rows, ...]. Rows that no range covers are not sent.
    send_counts: Rows sent to each rank, integers of shape [size].
    recv_counts: Rows received from each rank, integers of shape [size]. If every rank omits them, the
        ranks exchange them first.)" AIV_DOC_UNEVEN_OUT R"(
    send_displs: First row of the range sent to each rank. Ranges may overlap. By default they are packed.
    recv_displs: First row of the range received from each rank. Ranges must be disjoint. By default they
        are packed in rank order. Rows between ranges are unchanged in `out` and zero in a new array.)"
 AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of shape [sum(recv_counts), ...] if the ranges are packed.)"
 AIV_DOC_RAISES("a count is negative, a range exceeds its array, or receive ranges overlap.")},

{Operation::AllToAllVC, 2, 2, 4, {kX, kCountMatrix, kOut, kAsyncOp},
 "all_to_all_vc",
 R"(all_to_all_vc($self, /, x, count_matrix, *, out=None, async_op=False)
--

Exchanges rows as `all_to_all_v` does, with every rank's counts known to all.

Args:
    x: Array of shape [rows, ...], with the rows for each rank packed in rank order.
    count_matrix: Integers of shape [size, size], equal on all ranks. `count_matrix[i][j]` rows go from
        rank i to rank j.)" AIV_DOC_UNEVEN_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array with the rows from each rank, in rank order.)"
 AIV_DOC_RAISES("a count is negative, or `x` or `out` has too few rows.")},

{Operation::AllToAll, 1, 1, 3, {kX, kOut, kAsyncOp},
 "all_to_all",
 R"(all_to_all($self, /, x, *, out=None, async_op=False)
--

Splits `x` into `size` equal blocks of rows, and sends block j to rank j.

Args:
    x: Array of shape [size * rows, ...], the same shape on all ranks.)" AIV_DOC_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of the shape of `x`, with the block from each rank in rank order.)"
 AIV_DOC_RAISES("the row count is not a multiple of `size`, or `out` has the wrong shape.")},

{Operation::AllReduce, 1, 2, 4, {kX, kOp, kOut, kAsyncOp},
 "all_reduce",
 R"(all_reduce($self, /, x, op='sum', *, out=None, async_op=False)
--

Reduces `x` element-wise over all ranks, and gives every rank the result. `out=x` works in place.

Args:
    x: Array of any shape, the same on all ranks.)" AIV_DOC_OP AIV_DOC_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of the shape and dtype of `x`.)"
 AIV_DOC_RAISES("`op` is unknown, or `out` has the wrong shape.")},

{Operation::ReduceScatter, 1, 2, 4, {kX, kOp, kOut, kAsyncOp},
 "reduce_scatter",
 R"(reduce_scatter($self, /, x, op='sum', *, out=None, async_op=False)
--

Reduces `x` element-wise over all ranks, and gives rank i the i-th of `size` equal blocks of rows.

Args:
    x: Array of shape [size * rows, ...], the same shape on all ranks.)" AIV_DOC_OP AIV_DOC_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of shape [rows, ...].)"
 AIV_DOC_RAISES("`op` is unknown, the row count is not a multiple of `size`, or `out` has the wrong shape.")},

{Operation::ReduceScatterV, 2, 3, 5, {kX, kCounts, kOp, kOut, kAsyncOp},
 "reduce_scatter_v",
 R"(reduce_scatter_v($self, /, x, counts, op='sum', *, out=None, async_op=False)
--

Reduces `x` element-wise over all ranks, and gives rank i the next `counts[i]` rows.

Args:
    x: Array of shape [sum(counts), ...].
    counts: Rows that each rank receives, integers of shape [size], equal on all ranks.)"
 AIV_DOC_OP AIV_DOC_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of shape [counts[rank], ...].)"
 AIV_DOC_RAISES("`op` is unknown, `counts` do not add up to the row count, or `out` has the wrong shape.")},

{Operation::AllGather, 1, 1, 3, {kX, kOut, kAsyncOp},
 "all_gather",
 R"(all_gather($self, /, x, *, out=None, async_op=False)
--

Concatenates every rank's `x` on axis 0, in rank order.

Args:
    x: Array of shape [rows, ...], the same shape on all ranks. A 0-d array is one row.)"
 AIV_DOC_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of shape [size * rows, ...].)"
 AIV_DOC_RAISES("`out` has the wrong shape.")},

{Operation::AllGatherV, 1, 2, 4, {kX, kCounts, kOut, kAsyncOp},
 "all_gather_v",
 R"(all_gather_v($self, /, x, counts=None, *, out=None, async_op=False)
--

Concatenates every rank's `x` on axis 0, in rank order, where the row counts may differ.

Args:
    x: Array of shape [counts[rank], ...].
    counts: Rows of each rank, integers of shape [size], equal on all ranks. If every rank omits them, the
        ranks exchange them first.)" AIV_DOC_UNEVEN_OUT AIV_DOC_ASYNC R"(
Returns:
    `out`, or a new array of shape [sum(counts), ...].)"
 AIV_DOC_RAISES("`counts[rank]` is not the row count of `x`, or `out` has too few rows.")},

{Operation::Broadcast, 1, 2, 3, {kX, kRoot, kAsyncOp},
 "broadcast",
 R"(broadcast($self, /, x, root=0, *, async_op=False)
--

Overwrites `x` with the `x` of rank `root`.

Args:
    x: Array of any shape, the same on all ranks. It may be read-only on the root. If it is an intermediate
        tensor that requires grad, the gradients of all ranks flow to the root's.
    root: The sending rank, from 0 to `size - 1`.)" AIV_DOC_ASYNC R"(
Returns:
    `x`.)"
 AIV_DOC_RAISES("`root` is out of range, or `x` cannot be written.")},

{Operation::Barrier, 0, 0, 1, {kAsyncOp},
 "barrier",
 R"(barrier($self, /, *, async_op=False)
--

Blocks until every rank has called it.

Args:)" AIV_DOC_ASYNC R"(
Returns:
    None, or a `Work` if `async_op` is true.

Raises:)" AIV_DOC_FAILURES},

{Operation::ExchangeCounts, 1, 1, 2, {kSendCounts, kAsyncOp},
 "exchange_counts",
 R"(exchange_counts($self, /, send_counts, *, async_op=False)
--

Computes the `recv_counts` of an `all_to_all_v` from every rank's `send_counts`.

Args:
    send_counts: Rows that this rank sends to each rank, integers of shape [size].)" AIV_DOC_ASYNC R"(
Returns:
    Rows that each rank sends to this rank, an int64 NumPy array of shape [size].)"
 AIV_DOC_RAISES("a count is negative, or `send_counts` does not have `size` entries.")},

{Operation::Split, 1, 1, 1, {kX},
 "_gather_for_split",
 R"(_gather_for_split($self, x, /)
--

An `all_gather` that errors and `history` name "split".)"},
};

}  // namespace aiv::bindings
// clang-format on
