// Copies and fills, with validated operands.
#pragma once

#include "mock_acl/memory/address_space.h"

namespace aiv::mock {

// The source or destination of a copy or fill, which stays mapped while this object lives.
class Operand {
 public:
  // Rejects a range that is not wholly in one region or in accessible host memory.
  Operand(uint64_t address, uint64_t bytes, bool writable, const char* name);

  bool on_device() const { return region_ && region_->kind != Region::Kind::PinnedHost; }
  bool is_unpinned_host() const { return !region_; }
  bool is_imported() const { return region_ && region_->kind == Region::Kind::Imported; }

  void copy_from(const Operand& source) const;
  void fill(uint8_t value) const;

 private:
  std::optional<Region> region_;
  std::shared_ptr<Mapping> temporary_;  // For a partial import.
  std::byte* data_;
  uint64_t bytes_;
};

}  // namespace aiv::mock
