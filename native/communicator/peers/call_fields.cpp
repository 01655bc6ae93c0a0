#include "communicator/peers/call_fields.h"

#include <array>

#include "support/error.h"

namespace aiv {
namespace {

constexpr FieldName kCapture("capture"), kGraph("graph"), kDtype("dtype"), kOp("op"), kRoot("root"),
    kRecvCounts("recv_counts"), kCounts("counts"), kCountMatrix("count_matrix"), kShape("x.shape"),
    kRowShape("x.shape[1:]");

// Returns an enumerator's name, padded with zeros to a constant length, which is faster to copy.
template <auto kLast>
std::string_view get_padded_name(decltype(kLast) value) {
  static constexpr auto kNames = [] {
    std::array<FixedString<24>, static_cast<size_t>(kLast) + 1> names{};
    for (size_t index = 0; index < names.size(); ++index) {
      names[index].set(get_name(static_cast<decltype(kLast)>(index)));
    }
    return names;
  }();
  return {kNames[static_cast<size_t>(value)].characters, sizeof(kNames[0])};
}

// Axes of length 1 do not change the layout, so they may differ.
uint64_t hash_row_shape(const Array& array) {
  uint64_t hash = 0;
  for (const ptrdiff_t length : array.row_shape()) {
    if (length != 1) hash = mix(hash + 1, static_cast<uint64_t>(length));
  }
  return hash;
}

// Has CallDescriptor's interface, but only hashes the fields.
struct FieldHasher {
  uint64_t hash = 0;

  void reset(std::string_view, uint64_t key) { hash = hash_of(key); }
  void add_integer(const FieldName& name, uint64_t key) { hash = mix(hash + name.hash, key); }
  void add_text(const FieldName& name, std::string_view, uint64_t key) { add_integer(name, key); }
  void add_shape(const FieldName& name, std::span<const ptrdiff_t> lengths, uint64_t) {
    add_integer(name, hash_list(lengths));
  }
  void add_list(const FieldName& name, const Counts& values, uint32_t = 0) {
    add_integer(name, hash_list(values));
  }
};

template <typename Descriptor>
void add_fields(const Call& call, bool is_captured, uint32_t rank_count, Descriptor& descriptor) {
  using enum Operation;
  const Operation operation = call.operation;
  descriptor.reset(get_padded_name<Composite>(operation), static_cast<uint64_t>(operation));
  if (is_captured) descriptor.add_text(kCapture, "True", 1);
  if (operation == Replay) descriptor.add_integer(kGraph, call.graph_id);

  const Array& x = call.input;
  if (!x.element) return;
  descriptor.add_text(kDtype, {x.element->name, sizeof(x.element->name)}, x.element->id);
  if (call.reduction != Reduction::None) {
    descriptor.add_text(kOp, get_padded_name<Reduction::None>(call.reduction),
                        static_cast<uint64_t>(call.reduction));
  }
  if (operation == Broadcast || call.root != 0) descriptor.add_integer(kRoot, call.root);
  if (operation == AllToAllV || operation == AllGatherV) {
    const bool is_omitted = call.exchanges_counts;
    if (is_omitted || operation == AllToAllV) {
      descriptor.add_text(operation == AllToAllV ? kRecvCounts : kCounts, is_omitted ? "None" : "[...]",
                          is_omitted);
    }
  }

  if (operation != AllToAllV && operation != AllToAllVC && operation != ReduceScatterV &&
      operation != AllGatherV) {
    return descriptor.add_shape(kShape, x.shape, mix(hash_row_shape(x) + 1, x.rows));
  }
  descriptor.add_shape(kRowShape, x.row_shape(), hash_row_shape(x));
  if (operation == AllToAllVC) descriptor.add_list(kCountMatrix, call.count_matrix, rank_count);
  if (operation == ReduceScatterV) descriptor.add_list(kCounts, call.send_counts);
  if (operation == AllGatherV && !call.exchanges_counts) descriptor.add_list(kCounts, call.recv_counts);
}

}  // namespace

void describe_call(const Call& call, bool is_captured, uint32_t rank_count, CallDescriptor& descriptor) {
  add_fields(call, is_captured, rank_count, descriptor);
}

uint64_t hash_call_fields(const Call& call, bool is_captured) {
  FieldHasher hasher;
  add_fields(call, is_captured, 0, hasher);
  return hasher.hash;
}

std::string explain_mismatch(Operation operation, const CallDescriptor& first, uint32_t first_rank,
                             const CallDescriptor& second, uint32_t second_rank) {
  const auto [field, message] = CallDescriptor::describe_mismatch(first, first_rank, second, second_rank);
  if (field == kRowShape.text.get()) return message + " That includes a rank with no rows.";
  if (field == kGraph.text.get()) return message + " A graph has the number of its last captured call.";
  if (field == kShape.text.get() && (operation == Operation::AllGather || operation == Operation::AllToAll)) {
    return concat(message, " For different row counts, call ", get_name(operation), "_v.");
  }
  return message;
}

}  // namespace aiv
