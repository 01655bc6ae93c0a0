#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "hccl/aiv_args.h"

namespace aiv {

// A list of counts or displacements that needs no allocation on one server.
class Counts {
 public:
  Counts() {}  // Does not zero the storage, even when value-initialized.
  Counts(const Counts&) = delete;
  Counts& operator=(const Counts&) = delete;

  // Discards the values, and returns the storage.
  uint64_t* resize(size_t size) {
    if (size > std::size(local_)) {
      allocated_ = std::make_unique<uint64_t[]>(size);
      data_ = allocated_.get();
    }
    size_ = size;
    return data_;
  }

  bool empty() const { return size_ == 0; }
  size_t size() const { return size_; }
  uint64_t operator[](size_t index) const { return data_[index]; }
  const uint64_t* begin() const { return data_; }
  const uint64_t* end() const { return data_ + size_; }

 private:
  uint64_t* data_ = local_;
  size_t size_ = 0;
  std::unique_ptr<uint64_t[]> allocated_;
  uint64_t local_[hccl::kMaxServerRanks];
};

}  // namespace aiv
