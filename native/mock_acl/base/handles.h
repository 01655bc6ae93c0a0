// Handles that can be validated without a lock and without dereferencing them.
#pragma once

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "mock_acl/base/errors.h"
#include "mock_acl/base/process.h"

namespace aiv::mock {

// A handle is a serial number above a slot index. Serials are unique across kinds and continue in a
// forked child, so a handle that is stale, inherited or of another kind matches nothing. They start high
// enough that no handle is a usable address.
inline constinit std::atomic<uintptr_t> next_handle_serial{0x2ac1'0000'0000};

struct HandleTarget {
  std::atomic<void*> handle{nullptr};  // Null while the object is not in use.
  uint32_t slot = 0;
};

// Objects are reused but never freed, so a thread that races with their destruction reads valid memory.
template <typename T>
class HandleTable {
 public:
  HandleTable() {
    if (!slots_) throw std::bad_alloc();
  }

  T* find(const void* handle) const {
    T* object = slots_[reinterpret_cast<uintptr_t>(handle) % kSlots].load(std::memory_order_acquire);
    return object && object->handle.load(std::memory_order_acquire) == handle ? object : nullptr;
  }

  T& at(const void* handle) const {
    require(handle, T::kName);
    T* object = find(handle);
    if (!object) [[unlikely]]
      reject_invalid(handle);
    return *object;
  }

  // `prepare` sets the object up before any other thread can find it.
  template <typename Prepare>
  T& create(Prepare prepare) {
    const std::lock_guard lock(mutex_);
    if (unused_.empty()) grow();
    T& object = *unused_.back();
    prepare(object);
    unused_.pop_back();
    object.handle = reinterpret_cast<void*>(next_handle_serial++ * kSlots + object.slot);
    return object;
  }

  // Invalidates the handle, and reuses the object after `finish`. Returns false if the handle was invalid.
  template <typename Finish>
  bool destroy(void* handle, Finish finish) {
    T* object = find(handle);
    if (!object || !object->handle.compare_exchange_strong(handle, nullptr)) return false;
    finish(*object);
    const std::lock_guard lock(mutex_);
    unused_.push_back(object);
    return true;
  }

  // Visits the objects that are not in use too.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (uint32_t slot = 1, end = used_; slot < end; ++slot) visit(*slots_[slot].load());
  }

  // No object is created while the result is held.
  std::unique_lock<std::mutex> block_creation() { return std::unique_lock(mutex_); }

  uint64_t live_count() const {
    uint64_t count = 0;
    for_each([&](const T& object) { count += object.handle != nullptr; });
    return count;
  }

  [[noreturn]] static void reject_invalid(const void* handle) {
    throw_acl_error(ACL_ERROR_RT_INVALID_HANDLE, handle, " is not a live ", T::kName, " of this process");
  }

 private:
  static constexpr uint32_t kSlots = 1 << 16;

  void grow() {
    if (used_ == kSlots) {
      throw_acl_error(ACL_ERROR_RT_RESOURCE_ALLOC_FAIL, "the limit of ", kSlots - 1, " ", T::kName,
                      " handles is reached");
    }
    T* object = unused_.emplace_back(new T);
    object->slot = used_;
    slots_[used_] = object;
    ++used_;
  }

  // calloc leaves the pages untouched. Slot 0 stays empty, so that a null handle finds nothing.
  std::atomic<T*>* const slots_ = static_cast<std::atomic<T*>*>(calloc(kSlots, sizeof(std::atomic<T*>)));
  std::atomic<uint32_t> used_{1};
  std::mutex mutex_;
  std::vector<T*> unused_;
};

template <typename T>
HandleTable<T>& table() {
  return per_process<HandleTable<T>>();
}

}  // namespace aiv::mock
