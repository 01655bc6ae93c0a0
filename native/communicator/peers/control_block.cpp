#include "communicator/peers/control_block.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "support/units.h"

namespace aiv {

ControlBlock::ControlBlock(int fd, uint32_t local_index, uint32_t slot_count)
    : file_(std::make_shared<LivenessFile>(fd)),
      local_index_(local_index),
      slot_count_(slot_count),
      header_bytes_(
          round_up(sizeof(DescriptorHeader) + slot_count * sizeof(DescriptorHeader::RowCounts), kAlignment)),
      region_bytes_(2 * header_bytes_ + round_up(sizeof(RankSlot), kAlignment)) {
  const auto require = [&](bool succeeded, const char* action) {
    if (succeeded) return;
    const int error = errno;
    throw_runtime(hccl::Result::Syscall, "cannot ", action,
                  " the ranks' shared memory: ", std::strerror(error));
  };
  errno = EINVAL;
  require(local_index < slot_count && slot_count <= hccl::kMaxSuperPodRanks, "find this rank's slot in");
  require(ftruncate(fd, static_cast<off_t>(get_total_bytes())) == 0, "resize");
  require(file_->try_lock(local_index), "lock");
  void* const mapped = mmap(nullptr, get_total_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  require(mapped != MAP_FAILED, "map");
  memory_ = static_cast<std::byte*>(mapped);
  get_slot(local_index).process_token = get_process_token();
  get_slot(local_index).state.store(RankState::Active, std::memory_order_release);
}

ControlBlock::~ControlBlock() { munmap(memory_, get_total_bytes()); }

bool ControlBlock::has_exited(uint32_t index) const {
  if (index == local_index_ ||
      get_slot(index).state.load(std::memory_order_acquire) == RankState::NotJoined) {
    return false;
  }
  return uses_older_file_ ? older_file_->is_unlocked(older_file_->find_index(get_slot(index).process_token))
                          : file_->is_unlocked(index);
}

void ControlBlock::finish_handshake_round(uint32_t round) {
  if (slot_count_ == 1) return file_.reset();
  std::vector<uint64_t> tokens;
  for (uint32_t index = 0; index < slot_count_; ++index) tokens.push_back(get_slot(index).process_token);

  if (round == 0) {
    older_file_ = LivenessFile::find(tokens);
    get_slot(local_index_).liveness_file_id = older_file_ ? older_file_->id() : 0;
  } else if (round == 1) {
    for (uint32_t index = 0; older_file_ && index < slot_count_; ++index) {
      if (get_slot(index).liveness_file_id != older_file_->id()) older_file_.reset();
    }
    uses_older_file_ = older_file_ != nullptr;
  } else if (uses_older_file_) {
    file_.reset();  // Every peer has switched, so none tests this file's lock any more.
  } else {
    file_->register_processes(std::move(tokens));
  }
}

}  // namespace aiv
