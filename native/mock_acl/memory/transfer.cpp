#include "mock_acl/memory/transfer.h"

#include <cstring>

#include "mock_acl/base/errors.h"

namespace aiv::mock {

Operand::Operand(uint64_t address, uint64_t bytes, bool writable, const char* name)
    : region_(address_space().find(address)), data_(reinterpret_cast<std::byte*>(address)), bytes_(bytes) {
  if (region_) {
    if (!fits(address - region_->address, bytes, region_->bytes)) {
      throw_acl_error(kBadValue, name, ": ", bytes, " bytes at ", as_pointer(address),
                      " extend past the end of an allocation of ", region_->bytes);
    }
    const uint64_t offset = address - region_->address;
    if (region_->data) {
      data_ = region_->data + offset;
    } else {
      const uint64_t heap_offset = region_->import().record().heap_offset + offset;
      temporary_ = region_->import().peer().map_pages(heap_offset, bytes);
      data_ = temporary_->find(heap_offset, bytes);
    }
  } else if (address_space().is_in_heap(address)) {
    throw_acl_error(kBadValue, name, ": device memory at ", as_pointer(address), " is not allocated");
  } else if (!is_accessible(address, bytes, writable)) {
    throw_acl_error(kBadValue, name, ": ", bytes, " bytes at ", as_pointer(address), " are not ",
                    writable ? "writable" : "readable");
  }
}

void Operand::copy_from(const Operand& source) const { std::memmove(data_, source.data_, bytes_); }

void Operand::fill(uint8_t value) const {
  if (value == 0 && region_ && region_->is_shared) {
    address_space().zero(*region_, data_, bytes_);
  } else {
    std::memset(data_, value, bytes_);
  }
}

}  // namespace aiv::mock
