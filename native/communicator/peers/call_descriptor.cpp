#include "communicator/peers/call_descriptor.h"

#include "support/error.h"

namespace aiv {

CallDescriptor CallDescriptor::parse(std::string_view bytes) {
  CallDescriptor descriptor{};
  bytes.copy(reinterpret_cast<char*>(&descriptor), sizeof(descriptor));
  const auto is_in_bounds = [](const Field& field) {
    return field.kind <= Kind::List && field.first_word + field.count_words() <= kMaxWords;
  };
  if (bytes.size() > sizeof(descriptor) || descriptor.field_count_ > kMaxFields ||
      !std::ranges::all_of(descriptor.get_fields(), is_in_bounds)) {
    throw_bad_value("the ", bytes.size(), " bytes received are not a call descriptor");
  }
  return descriptor;
}

void CallDescriptor::set_rejection(std::string_view reason) {
  reset({}, 0);
  fingerprint_ = kRejectionFingerprint;
  char* const text = reinterpret_cast<char*>(words_);
  text[reason.copy(text, sizeof(words_) - 1)] = '\0';
}

std::span<const int64_t> CallDescriptor::get_values(const Field& field) const {
  return {words_ + field.first_word, field.count_words()};
}

const CallDescriptor::Field* CallDescriptor::find_field(const std::string& name) const {
  for (const Field& field : get_fields()) {
    if (field.name.get() == name) return &field;
  }
  return nullptr;
}

// "with dtype=float32" or "without dtype". Of a list, the first entry that differs from `other`'s.
std::string CallDescriptor::format_field(const std::string& name, const CallDescriptor& other) const {
  const Field* const field = find_field(name);
  if (!field) return "without " + name;
  const std::span<const int64_t> values = get_values(*field);
  if (field->kind == Kind::Integer) return concat("with ", name, "=", field->key);
  if (field->kind == Kind::Shape) return concat("with ", name, "=", format_shape(values));
  if (field->kind == Kind::Text) {
    const char* const text = reinterpret_cast<const char*>(values.data());
    return concat("with ", name, "=", std::string_view(text, strnlen(text, field->length)));
  }

  const Field* const other_field = other.find_field(name);
  const auto other_values = other_field ? other.get_values(*other_field) : std::span<const int64_t>();
  const auto index = static_cast<size_t>(std::ranges::mismatch(values, other_values).in1 - values.begin());
  if (index == values.size()) {
    return values.size() < other_values.size()
               ? concat("with len(", name, ")=", index)
               : concat("with ", name, "[", index, ":] of hash ", std::hex, field->key);
  }
  const uint32_t columns = field->column_count;
  const std::string subscript = columns ? concat(index / columns, "][", index % columns) : concat(index);
  return concat("with ", name, "[", subscript, "]=", values[index]);
}

CallDescriptor::Mismatch CallDescriptor::describe_mismatch(const CallDescriptor& first, uint32_t first_rank,
                                                           const CallDescriptor& second,
                                                           uint32_t second_rank) {
  if (second.is_rejection() != first.is_rejection() ? second.is_rejection() : first_rank > second_rank) {
    return describe_mismatch(second, second_rank, first, first_rank);
  }
  const std::string first_call = concat("rank ", first_rank, " called ", first.operation_.get());
  const std::string second_call = concat("rank ", second_rank, " called ", second.operation_.get());
  if (first.is_rejection()) {
    const char* const reason = reinterpret_cast<const char*>(first.words_);
    return {{},
            concat("rank ", first_rank,
                   " rejected the call: ", std::string_view(reason, strnlen(reason, sizeof(words_))),
                   ". However, ", second_call, ". Correct the arguments on rank ", first_rank, ".")};
  }
  if (first.operation_.get() == second.operation_.get()) {
    // Positions are visited in order, so that an optional field is reported before those that follow from it.
    for (size_t index = 0; index < kMaxFields; ++index) {
      for (const CallDescriptor* descriptor : {&first, &second}) {
        if (index >= descriptor->field_count_) continue;
        const std::string name = descriptor->fields_[index].name.get();
        const Field *const first_field = first.find_field(name), *const second_field =
                                                                     second.find_field(name);
        if (first_field && second_field && first_field->key == second_field->key) continue;
        return {name,
                concat(first_call, " ", first.format_field(name, second), ", but rank ", second_rank, " ",
                       second.format_field(name, first), ". ", name, " must be the same on every rank.")};
      }
    }
  }
  return {
      {},
      concat(first_call, ", but ", second_call, ". Every rank must make the same calls in the same order.")};
}

std::optional<std::string> find_mismatch(std::span<const CallDescriptor> descriptors) {
  const auto rejection = std::ranges::find_if(descriptors, &CallDescriptor::is_rejection);
  const auto reference =
      static_cast<uint32_t>(rejection == descriptors.end() ? 0 : rejection - descriptors.begin());
  for (uint32_t rank = 0; rank < descriptors.size(); ++rank) {
    if (descriptors[rank].get_fingerprint() == descriptors[reference].get_fingerprint()) continue;
    return CallDescriptor::describe_mismatch(descriptors[reference], reference, descriptors[rank], rank)
        .message;
  }
  return std::nullopt;
}

uint64_t compute_checksum(uint64_t fingerprint, uint32_t rank, uint32_t rank_count,
                          std::span<const uint64_t> send_counts, std::span<const uint64_t> recv_counts) {
  uint64_t sum = hash_of(fingerprint, rank) - hash_of(fingerprint, (rank + 1) % rank_count);
  for (size_t peer = 0; peer < send_counts.size(); ++peer) {
    if (send_counts[peer] != 0) sum += hash_of(rank, peer, send_counts[peer]);
  }
  for (size_t peer = 0; peer < recv_counts.size(); ++peer) {
    if (recv_counts[peer] != 0) sum -= hash_of(peer, rank, recv_counts[peer]);
  }
  return sum;
}

std::string format_count_mismatch(uint32_t source, uint64_t sent, uint32_t destination, uint64_t expected,
                                  std::string_view unit) {
  return concat("rank ", source, " sends ", sent, " ", unit, " to rank ", destination, ", which expects ",
                expected, ".");
}

std::optional<std::string> find_count_mismatch(const CountMatrix& send_counts, const CountMatrix& recv_counts,
                                               std::string_view unit) {
  const auto get_count = [](const CountMatrix& counts, uint32_t rank, uint32_t peer) {
    return rank < counts.size() && peer < counts[rank].size() ? counts[rank][peer] : 0;
  };
  const size_t rank_count = std::max(send_counts.size(), recv_counts.size());
  for (uint32_t source = 0; source < rank_count; ++source) {
    for (uint32_t destination = 0; destination < rank_count; ++destination) {
      const uint64_t sent = get_count(send_counts, source, destination);
      const uint64_t expected = get_count(recv_counts, destination, source);
      if (sent != expected) return format_count_mismatch(source, sent, destination, expected, unit);
    }
  }
  return std::nullopt;
}

}  // namespace aiv
