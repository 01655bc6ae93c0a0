// State that belongs to one process. A forked child starts with none, except for inherit_in_next_fork().
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace aiv::mock {

// Whether [offset, offset + bytes) lies in [0, limit), for any values.
constexpr bool fits(uint64_t offset, uint64_t bytes, uint64_t limit) {
  return offset <= limit && bytes <= limit - offset;
}

namespace detail {
template <typename T>
inline constinit std::atomic<void*> instance{nullptr};

[[gnu::cold]] void* create_instance(std::atomic<void*>& slot, void* (*create)());
}  // namespace detail

// This process's T, made on first use. It is never destroyed, so threads and exit handlers may use it to the
// end. The constructor of T must use nothing else from this file.
template <typename T>
T& per_process() {
  void* object = detail::instance<T>.load(std::memory_order_acquire);
  if (!object) [[unlikely]] {
    object = detail::create_instance(detail::instance<T>, []() -> void* { return new T; });
  }
  return *static_cast<T*>(object);
}

// Null until per_process<T>() has been called.
template <typename T>
T* get_if_created() {
  return static_cast<T*>(detail::instance<T>.load(std::memory_order_acquire));
}

// A file descriptor that a forked child closes.
class FileDescriptor {
 public:
  explicit FileDescriptor(const std::function<int()>& open);
  FileDescriptor(const FileDescriptor&) = delete;
  ~FileDescriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  // Both return false unless all the bytes were transferred.
  bool read(void* to, uint64_t bytes, uint64_t offset) const;
  bool write(const void* from, uint64_t bytes, uint64_t offset) const;

 private:
  int fd_;
};

// A shared mapping of a file. In a forked child its addresses stay reserved but inaccessible, so that stale
// pointers fault.
class Mapping {
 public:
  Mapping(const FileDescriptor& file, uint64_t offset, uint64_t bytes);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  uint64_t offset() const { return offset_; }
  uint64_t bytes() const { return bytes_; }

  // The address of a range of the file; null unless it is wholly mapped here.
  std::byte* find(uint64_t file_offset, uint64_t length) const {
    return fits(file_offset - offset_, length, bytes_) ? data_ + (file_offset - offset_) : nullptr;
  }

  // Atomically maps whole pages of `file` again, shared or copy-on-write. Returns false on failure.
  bool remap(const FileDescriptor& file, uint64_t file_offset, uint64_t length, bool is_private) const;

 private:
  std::byte* data_;
  const uint64_t offset_;
  const uint64_t bytes_;
};

// Pages of a Mapping that stay accessible in a forked child.
struct InheritedRange {
  std::byte* data;
  uint64_t bytes;
  const FileDescriptor* copy = nullptr;  // If not null, the child maps this file privately at `data`.
  uint64_t copy_offset = 0;
};

// Applies to one fork. Both processes release `resources` when it returns.
void inherit_in_next_fork(std::span<const InheritedRange> ranges, std::shared_ptr<void> resources);

// A random word that distinguishes this process from any other with its pid, its forked children included.
const uint64_t& process_identity();

}  // namespace aiv::mock
