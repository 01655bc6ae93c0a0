// Turns a call into launches: a single one if a kernel supports the call, and otherwise a sequence.
// Each decision depends only on values that are equal on all ranks, so all ranks make the same launches.
#pragma once

#include "communicator/device/executor.h"

namespace aiv {

class Composer {
 public:
  Composer(Executor& executor, Coordinator& coordinator);

  // Fills in the `recv_counts` that the user omitted.
  void exchange_counts(Call& call);

  void perform(Call& call);

 private:
  // In elements.
  struct Range {
    uint64_t first;
    uint64_t count;
  };

  // Temporary memory of a call, on the host or the device.
  struct Scratch : Buffer {
    Pool::Lease lease;
  };

  // composer.cpp
  void run_barrier();
  bool try_single_launch(const Call& call, Buffer input);
  bool try_all_reduce(const Collective& collective, Buffer input, Buffer output);
  void compose_from_exchange(const Call& call, Buffer input);
  void broadcast_by_exchange(hccl::DataType type, Buffer buffer, uint64_t count, uint32_t root);
  void exchange_ranges(hccl::DataType type, Buffer input, Buffer output);
  void validate_capturable(const Call& call) const;
  void reject_in_capture(const char* description) const;
  Scratch allocate_scratch(uint64_t bytes, bool on_device = false) const;

  // Sets the range, in elements of the transfer dtype, that the next launch sends to and receives from each
  // rank.
  template <typename Send, typename Receive>
  void set_ranges(Send get_send_range, Receive get_recv_range) {
    for (uint32_t peer = 0; peer < ranks_; ++peer) {
      const Range sent = get_send_range(peer), received = get_recv_range(peer);
      send_counts_[peer] = sent.count;
      send_displs_[peer] = sent.first;
      recv_counts_[peer] = received.count;
      recv_displs_[peer] = received.first;
    }
  }

  // host_reduction.cpp
  void compose_reduction(Call& call, Buffer input);
  void all_reduce_on_host(Call& call, Buffer input, Buffer output, uint64_t count);
  void reduce_scatter_on_host(Call& call, Buffer input);
  uint64_t get_slice_capacity(const Element& element) const;
  template <typename Slice>
  void reduce_slices(Call& call, Buffer input, Slice get_slice, Buffer output);
  Scratch get_receive_buffer(uint64_t bytes);
  void reduce_sources(Call& call, std::byte* out, uint64_t count);

  Executor& executor_;
  Coordinator& coordinator_;
  const uint32_t rank_;
  const uint32_t ranks_;
  const uint64_t max_bytes_per_peer_;
  std::vector<uint64_t> send_counts_, send_displs_, recv_counts_, recv_displs_, count_matrix_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte> receive_buffer_;
};

}  // namespace aiv
