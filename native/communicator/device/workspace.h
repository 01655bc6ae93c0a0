// A communicator's device buffers, and its peers' as this rank maps them.
#pragma once

#include "communicator/device/event.h"
#include "communicator/device/handshake.h"

namespace aiv {

// Ordinary launches use one set of DATA and FLAG buffers and captured launches another, as each has its own
// tags.
enum class BufferSet : uint32_t { Ordinary, Captured };

class Workspace {
 public:
  Workspace(Device& device, std::shared_ptr<ControlBlock> control_block)
      : device_(device), control_block_(std::move(control_block)) {}

  // Runs the handshake and maps the peers' buffers, in the order that an NPU needs. Needs the device's
  // context.
  Topology connect(Coordinator& coordinator, const Settings& settings);

  // Fills in every address but the input and output.
  Resources get_resources(BufferSet set, DataBuffer buffer) const {
    const Addresses& addresses = sets_[static_cast<size_t>(set)];
    return {0,
            0,
            buffer == DataBuffer::Data ? addresses.data : ccl_,
            addresses.flags,
            addresses.info_table,
            counters_,
            0};
  }

  // Device memory for launches whose data is ignored.
  static constexpr uint64_t kScratchBytes = 8 * KiB;
  std::byte* get_scratch() const;

  // For a failed kernel that could not be aborted, and so may still access this rank's and the peers'
  // buffers.
  void keep_mapped_until(std::shared_ptr<const Event> kernel_end) { kernel_end_ = std::move(kernel_end); }

  // Keeps memory from reuse until no peer can still write it.
  void hold(Pool::Lease lease) { held_.push_back(std::move(lease)); }

  // Unmaps the peers' buffers, and frees this rank's once the peers have unmapped them. It waits `timeout`
  // for that; a workspace still in use is freed by a later call. Releases all it can before it throws.
  static void release(std::unique_ptr<Workspace> workspace, Clock::duration timeout, void (*check_signals)());

  // Frees the released workspaces that no peer maps any more. Then throws `error` or its own first, if any.
  static void free_deferred(std::string error = {});

 private:
  struct Addresses {
    std::vector<uint64_t> data;
    std::vector<uint64_t> flags;
    uint64_t info_table = 0;
  };
  struct Export;

  Export allocate(const Settings& settings, const std::vector<PeerInfo>& peers, uint32_t rank);
  void import(const std::vector<PeerInfo>& peers, const std::vector<Export>& exports, uint32_t rank);

  // workspace_release.cpp
  bool is_unmapped_everywhere() const;
  void close_imports(std::string& error);
  void free(std::string& error);

  Device& device_;
  std::shared_ptr<ControlBlock> control_block_;
  bool spans_hosts_ = false;
  std::byte* memory_ = nullptr;
  std::string export_key_;
  std::vector<std::string> imported_keys_;
  std::vector<uint64_t> ccl_;
  Addresses sets_[2];
  OpCounters counters_{};
  std::vector<Pool::Lease> held_;
  std::shared_ptr<const Event> kernel_end_;
};

}  // namespace aiv
