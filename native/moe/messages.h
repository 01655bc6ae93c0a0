// The wire format of MoE calls. In each call a rank sends every rank, itself included, one message:
//
//   header | call descriptor | expert ids | weights | scales | rows
//
// Each part starts at a multiple of 64 bytes, and the last four have one entry for each row. A message holds
// its own length, so ranks whose calls differ still complete the exchange, and all of them see the
// difference.
#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "moe/rows.h"

namespace aiv::moe {

enum Section { kIdSection, kWeightSection, kScaleSection, kRowSection, kSectionCount };

// The bytes of one entry in each section.
using EntryBytes = std::array<int64_t, kSectionCount>;

// What the ranks must agree on.
struct CallIdentity {
  std::string_view descriptor;
  int64_t handle_id;  // The sequence number of the earlier call that this one refers to, or 0.

  bool operator==(const CallIdentity&) const = default;
};

struct MessageHeader {
  CallIdentity identity;
  int64_t sequence_number;  // Counts the calls of the sender's process. Rank 0's identifies the call.
  int64_t row_count;
  int64_t message_bytes;
};

// Throws a Mismatch error unless `buffer` consists of `rank_count` messages.
std::vector<MessageHeader> read_headers(std::span<const std::byte> buffer, int64_t rank_count);

// One message for each rank, in rank order.
class Messages {
 public:
  // The message of `local_rank` has no rows, as they are read in place. Call `write_headers` next.
  Messages(const CallIdentity& identity, std::span<const int64_t> row_counts, const EntryBytes& entry_bytes,
           int64_t local_rank);

  int64_t get_rank_count() const { return std::ssize(message_bytes_); }
  std::span<const int64_t> get_message_bytes() const { return message_bytes_; }
  int64_t get_total_bytes() const { return total_bytes_; }

  void write_headers(std::byte* buffer);

  // Uses `buffer`, whose headers are given, if its messages have this identity and layout.
  bool attach_received(std::byte* buffer, std::span<const MessageHeader> headers);

  ByteRows get_section(int64_t rank, Section section) const {
    const SectionLayout& layout = sections_[rank][section];
    return {buffer_ + layout.offset, layout.row_count, entry_bytes_[section]};
  }

 private:
  struct SectionLayout {
    int64_t offset, row_count;
  };

  CallIdentity identity_;
  EntryBytes entry_bytes_;
  std::vector<std::array<SectionLayout, kSectionCount>> sections_;
  std::vector<int64_t> message_bytes_;
  int64_t total_bytes_ = 0;
  std::byte* buffer_ = nullptr;
};

}  // namespace aiv::moe
