// One call of the API, as the user made it. Its counts are rows of axis 0.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "acl/types.h"
#include "communicator/types/counts.h"
#include "hccl/types.h"
#include "reduction/reduction.h"

namespace aiv {

enum class Operation : uint8_t {
  StartUp,
  AllToAllV,
  AllToAllVC,
  AllToAll,
  AllReduce,
  ReduceScatter,
  ReduceScatterV,
  AllGather,
  AllGatherV,
  Broadcast,
  Barrier,
  ExchangeCounts,
  Replay,
  Split,      // An all_gather of the arguments of `split`.
  Composite,  // An operation that a higher layer builds from these. It is only ever rejected.
};

constexpr const char* get_name(Operation operation) {
  constexpr const char* kNames[] = {
      "start-up",       "all_to_all_v",     "all_to_all_vc", "all_to_all",   "all_reduce",
      "reduce_scatter", "reduce_scatter_v", "all_gather",    "all_gather_v", "broadcast",
      "barrier",        "exchange_counts",  "replay",        "split",        "composite operation"};
  return kNames[static_cast<size_t>(operation)];
}

// Returns the operation that has this name, or Composite.
constexpr Operation find_operation(std::string_view name) {
  auto operation = Operation::AllToAllV;
  while (operation != Operation::Composite && name != get_name(operation))
    operation = static_cast<Operation>(static_cast<uint8_t>(operation) + 1);
  return operation;
}

// The first four have HCCL's values.
enum class Reduction : uint8_t { Sum, Prod, Max, Min, Avg, None };

constexpr const char* get_name(Reduction reduction) {
  constexpr const char* kNames[] = {"sum", "prod", "max", "min", "avg", "none"};
  return kNames[static_cast<size_t>(reduction)];
}

// An array's dtype. There is one object for each, and it lives as long as the process.
struct Element {
  enum class Kind : uint8_t { Boolean, Integer, Inexact, Opaque };

  uint64_t id;  // The same in every process.
  char name[32];
  uint64_t bytes;
  Kind kind;
  // The type in which kernels transfer it: itself if HCCL has it, and otherwise an unsigned integer.
  hccl::DataType transfer_dtype;
  bool is_transfer_dtype;
  uint64_t transfer_count;  // Values of `transfer_dtype` per element.
  // The floating-point type of the element, or of its real and imaginary parts, if HCCL has that type.
  std::optional<hccl::DataType> component_dtype;
};

struct Buffer {
  std::byte* data = nullptr;
  bool on_device = false;  // The host cannot dereference `data`.

  Buffer operator+(uint64_t bytes) const { return {data + bytes, on_device}; }
};

// A contiguous, aligned array. A 0-d array counts as a single row.
struct Array : Buffer {
  const Element* element = nullptr;
  std::span<const ptrdiff_t> shape;
  uint64_t rows = 0;
  uint64_t row_elements = 0;
  bool is_staged = false;  // It is the staging buffer of an array that cannot be used directly.

  std::span<const ptrdiff_t> row_shape() const { return shape.empty() ? shape : shape.subspan(1); }
  uint64_t elements() const { return rows * row_elements; }
  uint64_t bytes() const { return element ? elements() * element->bytes : 0; }
};

class Graph;

// The virtual functions may be called on any thread.
struct Call {
  explicit Call(Operation what) : operation(what) {}
  virtual ~Call() = default;

  Operation operation;
  Reduction reduction = Reduction::None;
  uint32_t root = 0;
  Array input;
  Array output;
  aclrtStream stream = nullptr;  // That of the arrays, if they are on the device.
  Graph* graph = nullptr;        // For Operation::Replay.
  uint64_t graph_id = 0;         // Of `graph`.

  // reduce_scatter_v's counts are `send_counts`, and all_gather_v's are `recv_counts`.
  Counts send_counts, send_displs, recv_counts, recv_displs, count_matrix;
  bool exchanges_counts = false;  // `recv_counts` were omitted, so the ranks exchange them first.

  // Runs when the call starts, and so after the earlier calls that may write its arrays.
  virtual void prepare_inputs() {}

  // Sets `output` once those counts are known.
  virtual void bind_output() {}

  // Reduces elements that the reduction library does not support. `out` may be one of the sources.
  virtual void reduce_on_host(std::byte* /*out*/, std::span<const std::byte* const> /*sources*/,
                              uint64_t /*count*/, reduction::Order) {}

  // Returns an owner of the NPU tensors' memory, so that the call can return before its kernel has ended.
  virtual std::shared_ptr<void> retain_storage() { return nullptr; }

  // Runs when an asynchronous call has succeeded, before its task is marked as done.
  virtual void write_back() {}
};

}  // namespace aiv
