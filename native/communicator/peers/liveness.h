// Detects the exit of a peer's process. Each rank holds a record lock on its own byte of a shared file. A
// child does not inherit that lock, and the system releases it at exit, even if the process is not reaped.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace aiv {

// Identifies this process among those of its host, also across PID namespaces.
uint64_t get_process_token();

class LivenessFile : public std::enable_shared_from_this<LivenessFile> {
 public:
  // Takes ownership of `fd`. Closing any descriptor of the file would release this process's lock.
  explicit LivenessFile(int fd) : fd_(fd) {}
  ~LivenessFile();
  LivenessFile(const LivenessFile&) = delete;
  LivenessFile& operator=(const LivenessFile&) = delete;

  // Returns false, and sets errno, on failure.
  bool try_lock(uint32_t index);
  bool is_unlocked(uint32_t index) const;

  // Nonzero once locked, and equal in all processes.
  uint64_t id() const { return id_; }

  // Lets later communicators of the same processes use this file. `tokens` are by index.
  void register_processes(std::vector<uint64_t> tokens);
  uint32_t find_index(uint64_t token) const;

  // Returns the oldest registered file that all these processes have locked, or null.
  static std::shared_ptr<LivenessFile> find(std::span<const uint64_t> tokens);

 private:
  int fd_;
  uint64_t id_ = 0;
  std::vector<uint64_t> tokens_;
};

}  // namespace aiv
