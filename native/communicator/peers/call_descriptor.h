// What the ranks' calls must have in common: an operation name and named fields.
//
// The communicator shares descriptors through its control block. The torch.distributed backend and the MoE
// layer send them over their own transports. All use this fingerprint and this mismatch message.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "support/hash.h"
#include "support/text.h"

namespace aiv {

struct FieldName {
  static constexpr size_t kMaxBytes = 23;

  constexpr explicit FieldName(std::string_view name) : hash(hash_text(name)) { text.set(name); }

  FixedString<kMaxBytes + 1> text{};
  uint64_t hash;
};

// Trivially copyable and free of pointers. Calls are compared by each field's key, which is the value or its
// hash. The stored value serves only the message, and is truncated if it does not fit.
class CallDescriptor {
 public:
  static constexpr size_t kMaxFields = 10;
  static constexpr size_t kMaxOperationBytes = 31;
  static constexpr uint64_t kRejectionFingerprint = 1;

  // Throws unless `bytes` is a descriptor, with or without its trailing zeros.
  static CallDescriptor parse(std::string_view bytes);

  // Removes all fields. `key` identifies the operation.
  void reset(std::string_view operation, uint64_t key) {
    fingerprint_ = hash_of(key);
    field_count_ = word_count_ = 0;
    operation_.set(operation);
  }

  // Describes a call that this rank has rejected.
  void set_rejection(std::string_view reason);

  void add_integer(const FieldName& name, uint64_t value) { add_field(name, Kind::Integer, value, 0); }

  void add_text(const FieldName& name, std::string_view text, uint64_t key) {
    const size_t bytes = std::min({text.size(), kMaxTextBytes, count_free_words() * sizeof(uint64_t)});
    std::memcpy(words_ + word_count_, text.data(), bytes);
    add_field(name, Kind::Text, key, bytes);
  }

  // The message shows the whole shape. `key` covers the axes that must match.
  template <typename Lengths>
  void add_shape(const FieldName& name, const Lengths& lengths, uint64_t key) {
    add_field(name, Kind::Shape, key, store_words(lengths));
  }

  // The message shows the first entry that differs, as an entry of a matrix if `column_count` is not 0.
  template <typename Values>
  void add_list(const FieldName& name, const Values& values, uint32_t column_count = 0) {
    add_field(name, Kind::List, hash_list(values), store_words(values)).column_count = column_count;
  }

  // Equal for calls that match, and for any two rejections.
  uint64_t get_fingerprint() const { return fingerprint_; }
  bool is_rejection() const { return fingerprint_ == kRejectionFingerprint; }

  struct Mismatch {
    std::string field;  // Empty if the operations differ, or one call was rejected.
    std::string message;
  };

  // For descriptors whose fingerprints differ. The result does not depend on the order of the two.
  static Mismatch describe_mismatch(const CallDescriptor& first, uint32_t first_rank,
                                    const CallDescriptor& second, uint32_t second_rank);

 private:
  static constexpr size_t kMaxTextBytes = 96;
  static constexpr size_t kMaxWords = 72;

  enum class Kind : uint8_t { Integer, Text, Shape, List };

  struct Field {
    decltype(FieldName::text) name;
    uint64_t key;
    Kind kind;
    uint8_t first_word;
    uint16_t length;  // As stored: bytes of a text, or entries of a shape or list.
    uint32_t column_count;

    size_t count_words() const { return kind == Kind::Text ? (length + 7) / 8 : length; }
  };

  size_t count_free_words() const { return kMaxWords - word_count_; }

  template <typename Values>
  size_t store_words(const Values& values) {
    const size_t count = std::min(std::size(values), count_free_words());
    std::copy_n(std::begin(values), count, words_ + word_count_);
    return count;
  }

  Field& add_field(const FieldName& name, Kind kind, uint64_t key, size_t length) {
    Field& field = fields_[field_count_++];
    field = {name.text, key, kind, static_cast<uint8_t>(word_count_), static_cast<uint16_t>(length), 0};
    word_count_ += static_cast<uint32_t>(field.count_words());
    fingerprint_ = mix(fingerprint_ + name.hash, key);
    return field;
  }

  std::span<const Field> get_fields() const { return {fields_, field_count_}; }
  std::span<const int64_t> get_values(const Field& field) const;
  const Field* find_field(const std::string& name) const;
  std::string format_field(const std::string& name, const CallDescriptor& other) const;

  uint64_t fingerprint_;
  uint32_t field_count_;
  uint32_t word_count_;
  FixedString<kMaxOperationBytes + 1> operation_;
  Field fields_[kMaxFields];
  int64_t words_[kMaxWords];
};

static_assert(sizeof(CallDescriptor) == 1024 && std::is_trivially_copyable_v<CallDescriptor>);

// Returns the message for the first rejection or difference among all ranks' descriptors, if they differ.
std::optional<std::string> find_mismatch(std::span<const CallDescriptor> descriptors);

// Returns this rank's term of a sum over all ranks. The sum is zero if the fingerprints are equal and each
// rank expects what the others send, since every hash is then added by one rank and subtracted by another.
uint64_t compute_checksum(uint64_t fingerprint, uint32_t rank, uint32_t rank_count,
                          std::span<const uint64_t> send_counts, std::span<const uint64_t> recv_counts);

std::string format_count_mismatch(uint32_t source, uint64_t sent, uint32_t destination, uint64_t expected,
                                  std::string_view unit = "rows");

// Indexed by rank and then by peer.
using CountMatrix = std::vector<std::vector<uint64_t>>;

// Returns the message for the first count that its receiver does not expect, if there is one.
std::optional<std::string> find_count_mismatch(const CountMatrix& send_counts, const CountMatrix& recv_counts,
                                               std::string_view unit = "rows");

}  // namespace aiv
