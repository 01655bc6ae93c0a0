#include "moe/messages.h"

#include <atomic>
#include <cstring>

#include "support/error.h"
#include "support/units.h"

namespace aiv::moe {
namespace {

constexpr int64_t kPartAlignment = 64;
constexpr int64_t kMagic = 0x31'45'4F'4D'2D'56'49'41;  // "AIV-MOE1"

struct WireHeader {
  int64_t magic, message_bytes, descriptor_bytes, handle_id, sequence_number, row_count;
};

constexpr int64_t kWireHeaderBytes = sizeof(WireHeader);

std::atomic<int64_t> last_sequence_number;

}  // namespace

std::vector<MessageHeader> read_headers(std::span<const std::byte> buffer, int64_t rank_count) {
  std::vector<MessageHeader> headers;
  headers.reserve(rank_count);
  for (int64_t rank = 0; rank < rank_count; ++rank) {
    WireHeader header{};
    if (buffer.size() >= sizeof header) std::memcpy(&header, buffer.data(), sizeof header);
    if (header.magic != kMagic || header.message_bytes < kWireHeaderBytes ||
        header.message_bytes > std::ssize(buffer) || header.descriptor_bytes < 0 ||
        header.descriptor_bytes > header.message_bytes - kWireHeaderBytes || header.row_count < 0 ||
        header.row_count > INT32_MAX) {
      throw Error(ErrorKind::Mismatch, hccl::Result::Para,
                  concat("rank ", rank, " made another all-to-all call in place of this MoE call"));
    }
    const std::string_view descriptor(reinterpret_cast<const char*>(buffer.data()) + sizeof header,
                                      header.descriptor_bytes);
    headers.push_back(
        {{descriptor, header.handle_id}, header.sequence_number, header.row_count, header.message_bytes});
    buffer = buffer.subspan(header.message_bytes);
  }
  return headers;
}

Messages::Messages(const CallIdentity& identity, std::span<const int64_t> row_counts,
                   const EntryBytes& entry_bytes, int64_t local_rank)
    : identity_(identity),
      entry_bytes_(entry_bytes),
      sections_(row_counts.size()),
      message_bytes_(row_counts.size()) {
  for (int64_t rank = 0; rank < get_rank_count(); ++rank) {
    const int64_t start = total_bytes_;
    total_bytes_ += round_up(kWireHeaderBytes + identity.descriptor.size(), kPartAlignment);
    for (int section = 0; section < kSectionCount; ++section) {
      const int64_t row_count = section == kRowSection && rank == local_rank ? 0 : row_counts[rank];
      sections_[rank][section] = {total_bytes_, row_count};
      total_bytes_ += round_up(row_count * entry_bytes[section], kPartAlignment);
    }
    message_bytes_[rank] = total_bytes_ - start;
  }
}

void Messages::write_headers(std::byte* buffer) {
  buffer_ = buffer;
  const int64_t sequence_number = ++last_sequence_number;
  for (int64_t rank = 0, start = 0; rank < get_rank_count(); start += message_bytes_[rank++]) {
    // Each part's padding is zeroed, so that no stale memory leaves the process.
    for (const SectionLayout& next : sections_[rank])
      std::memset(buffer + next.offset - kPartAlignment, 0, kPartAlignment);
    std::memset(buffer + start + message_bytes_[rank] - kPartAlignment, 0, kPartAlignment);

    const WireHeader header{kMagic,
                            message_bytes_[rank],
                            std::ssize(identity_.descriptor),
                            identity_.handle_id,
                            sequence_number,
                            sections_[rank][kIdSection].row_count};
    std::memcpy(buffer + start, &header, sizeof header);
    copy_bytes(buffer + start + sizeof header, identity_.descriptor.data(), header.descriptor_bytes);
  }
}

bool Messages::attach_received(std::byte* buffer, std::span<const MessageHeader> headers) {
  for (int64_t rank = 0; rank < get_rank_count(); ++rank) {
    const MessageHeader& header = headers[rank];
    if (header.identity != identity_ || header.message_bytes != message_bytes_[rank] ||
        header.row_count != sections_[rank][kIdSection].row_count) {
      return false;
    }
  }
  buffer_ = buffer;
  return true;
}

}  // namespace aiv::moe
