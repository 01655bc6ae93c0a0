#include "communicator/calls/validation.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/error.h"
#include "support/text.h"

namespace aiv {
namespace {

// Sets `displs` so that the ranges are adjacent, and returns their end. Every count and displacement is at
// most hccl::kMaxCount, so no sum in this file can overflow.
uint64_t pack_ranges(const Counts& counts, Counts& displs) {
  uint64_t* const starts = displs.resize(counts.size());
  uint64_t end = 0;
  for (size_t peer = 0; peer < counts.size(); ++peer) {
    starts[peer] = end;
    end += counts[peer];
  }
  return end;
}

// Returns one past the last row in use. An empty range uses none, wherever it starts.
uint64_t compute_extent(const Counts& counts, Counts& displs) {
  if (displs.empty()) return pack_ranges(counts, displs);
  uint64_t end = 0;
  for (size_t peer = 0; peer < counts.size(); ++peer) {
    if (counts[peer] != 0) end = std::max(end, displs[peer] + counts[peer]);
  }
  return end;
}

void validate_disjoint(const Counts& counts, const Counts& displs) {
  uint64_t end = 0;
  bool ascending = true;
  for (size_t peer = 0; peer < counts.size(); ++peer) {
    if (counts[peer] == 0) continue;
    ascending &= displs[peer] >= end;
    end = displs[peer] + counts[peer];
  }
  if (ascending) return;

  std::vector<size_t> peers;
  for (size_t peer = 0; peer < counts.size(); ++peer) {
    if (counts[peer] != 0) peers.push_back(peer);
  }
  std::ranges::stable_sort(peers, {}, [&](size_t peer) { return displs[peer]; });
  for (size_t index = 1; index < peers.size(); ++index) {
    const size_t first = peers[index - 1], second = peers[index];
    if (displs[first] + counts[first] > displs[second]) {
      throw_bad_value("recv_displs overlap: the ", counts[first], " rows from rank ", first, " start at row ",
                      displs[first], ", and those from rank ", second, " at row ", displs[second]);
    }
  }
}

void validate_reduction(const Call& call) {
  const Element& element = *call.input.element;
  if (element.kind == Element::Kind::Opaque) {
    throw_bad_type("cannot reduce dtype ", element.name, ": it is neither numeric nor bool");
  }
  if (element.kind == Element::Kind::Boolean && call.reduction == Reduction::Avg) {
    throw_bad_type("cannot average dtype bool: convert x to a numeric dtype first");
  }
}

// Row shapes that differ only by axes of length 1 have the same memory layout.
bool ends_with(std::span<const ptrdiff_t> shape, std::span<const ptrdiff_t> tail) {
  auto axis = shape.rbegin();
  for (auto expected = tail.rbegin(); expected != tail.rend(); ++expected) {
    if (*expected == 1) continue;
    while (axis != shape.rend() && *axis == 1) ++axis;
    if (axis == shape.rend() || *axis++ != *expected) return false;
  }
  return true;
}

}  // namespace

void validate_input(Call& call, uint32_t rank, uint32_t ranks) {
  const uint64_t rows = call.input.rows;
  if (call.input.elements() > hccl::kMaxCount) {
    throw_bad_value("x has ", call.input.elements(), " elements, past the limit of ", hccl::kMaxCount);
  }
  if (call.reduction != Reduction::None) validate_reduction(call);

  switch (call.operation) {
    case Operation::AllToAllVC: {
      uint64_t* const sent = call.send_counts.resize(ranks);
      uint64_t* const received = call.recv_counts.resize(ranks);
      for (uint32_t peer = 0; peer < ranks; ++peer) {
        sent[peer] = call.count_matrix[rank * ranks + peer];
        received[peer] = call.count_matrix[peer * ranks + rank];
      }
      if (const uint64_t end = pack_ranges(call.send_counts, call.send_displs); end > rows) {
        throw_bad_value("count_matrix[", rank, "] sends ", end, " rows, but x has only ", rows);
      }
      break;
    }
    case Operation::AllToAllV:
      if (const uint64_t end = compute_extent(call.send_counts, call.send_displs); end > rows) {
        throw_bad_value("send_counts and their displacements need ", end, " rows, but x has only ", rows);
      }
      if (!call.exchanges_counts && call.send_counts[rank] != call.recv_counts[rank]) {
        throw Error(ErrorKind::Mismatch, hccl::Result::Para,
                    concat("rank ", rank, " sends itself ", call.send_counts[rank], " rows (send_counts[",
                           rank, "]) but expects ", call.recv_counts[rank], " (recv_counts[", rank, "])"));
      }
      break;
    case Operation::AllToAll:
    case Operation::ReduceScatter:
      if (rows % ranks != 0) {
        throw_bad_value("x has ", rows, " rows, which ", ranks, " ranks cannot share equally: use ",
                        get_name(call.operation), "_v");
      }
      break;
    case Operation::ReduceScatterV:
      if (const uint64_t end = pack_ranges(call.send_counts, call.send_displs); end != rows) {
        throw_bad_value("counts add up to ", end, " rows, but x has ", rows);
      }
      break;
    case Operation::AllGatherV:
      if (!call.exchanges_counts && call.recv_counts[rank] != rows) {
        throw_bad_value("counts[", rank, "] is ", call.recv_counts[rank], ", but x has ", rows, " rows");
      }
      break;
    default:
      break;
  }
}

uint64_t count_result_rows(Call& call, uint32_t rank, uint32_t ranks) {
  uint64_t rows = call.input.rows;
  switch (call.operation) {
    case Operation::AllToAllV:
    case Operation::AllToAllVC:
    case Operation::AllGatherV:
      if (!call.recv_displs.empty()) validate_disjoint(call.recv_counts, call.recv_displs);
      rows = compute_extent(call.recv_counts, call.recv_displs);
      break;
    case Operation::ReduceScatter:
      return rows / ranks;
    case Operation::ReduceScatterV:
      return call.send_counts[rank];
    case Operation::AllGather:
    case Operation::Split:
      rows *= ranks;
      break;
    default:
      return rows;
  }
  uint64_t elements;
  if (__builtin_mul_overflow(rows, call.input.row_elements, &elements) || elements > hccl::kMaxCount) {
    throw_bad_value("the result would have ", rows, " rows of ", call.input.row_elements,
                    " elements, past the limit of ", hccl::kMaxCount, " elements");
  }
  return rows;
}

void validate_output(const Call& call, uint64_t rows) {
  const Array &x = call.input, &out = call.output;
  if (out.element != x.element)
    throw_bad_type("out has dtype ", out.element->name, ", but x has ", x.element->name);

  // Where the counts vary, `out` may be a buffer with unused rows.
  const bool may_be_longer = call.operation == Operation::AllToAllV ||
                             call.operation == Operation::AllToAllVC ||
                             call.operation == Operation::AllGatherV;
  const bool same_rows = out.row_elements == x.row_elements && ends_with(out.row_shape(), x.row_shape());
  if (same_rows && (may_be_longer ? out.rows >= rows : out.rows == rows)) return;
  // It may also be flat, or stack the ranks on an axis of their own.
  if (out.elements() == rows * x.row_elements &&
      (out.shape.size() <= 1 || ends_with(out.shape, x.row_shape()))) {
    return;
  }
  std::vector<ptrdiff_t> expected{static_cast<ptrdiff_t>(rows)};
  expected.insert(expected.end(), x.row_shape().begin(), x.row_shape().end());
  throw_bad_value("out has shape ", format_shape(out.shape), ", but the result has shape ",
                  format_shape(expected));
}

}  // namespace aiv
