#include "bindings/communicator/dtypes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#include "bindings/communicator/callbacks.h"
#include "support/hash.h"
#include "support/units.h"

namespace aiv::bindings {
namespace {

// Dtypes are interned by name, from which all of their properties follow.
const Dtype& intern_dtype(py::handle descr) {
  static auto& interned = *new std::unordered_map<std::string, Dtype>;
  const py::object type = call_python(callbacks.describe_dtype, descr);
  auto name = type.attr("name").cast<std::string>();
  if (const auto found = interned.find(name); found != interned.end()) return found->second;

  const auto read_type = [](py::handle code) { return static_cast<hccl::DataType>(code.cast<uint32_t>()); };
  Dtype dtype{};
  for (const char letter : name) dtype.id = mix(dtype.id + 1, static_cast<unsigned char>(letter));
  size_t length = std::min(name.size(), sizeof(dtype.name) - 1);
  while ((name[length] & 0xC0) == 0x80) --length;  // Truncates between UTF-8 characters.
  name.copy(dtype.name, length);
  dtype.bytes = type.attr("itemsize").cast<uint64_t>();
  dtype.kind = static_cast<Element::Kind>(type.attr("kind").cast<int>());
  dtype.transfer_dtype = read_type(type.attr("transfer_code"));
  dtype.is_transfer_dtype = type.attr("is_transfer_dtype").cast<bool>();
  dtype.transfer_count = dtype.bytes / element_bytes(dtype.transfer_dtype);
  if (const py::object code = type.attr("component_code"); !code.is_none())
    dtype.component_dtype = read_type(code);
  if (py::object canonical = type.attr("dtype"); !canonical.is_none())
    dtype.descr = reinterpret_cast<PyArray_Descr*>(canonical.release().ptr());
  return interned.emplace(std::move(name), dtype).first->second;
}

}  // namespace

const Dtype& get_dtype(PyArray_Descr* descr) {
  struct CacheEntry {
    PyArray_Descr* descr;  // Holds a reference, so that no other descriptor gets its address.
    const Dtype* dtype;
  };
  static std::array<CacheEntry, 64> cache{};
  // User-defined types are numbered from 256, and take the upper half.
  CacheEntry& entry =
      cache[static_cast<unsigned>(descr->type_num + (descr->type_num >> 3 & 32)) % cache.size()];
  if (entry.descr == descr) [[likely]]
    return *entry.dtype;
  const Dtype& dtype = intern_dtype(reinterpret_cast<PyObject*>(descr));
  if (PyDataType_HASFIELDS(descr)) return dtype;  // Its fields can be renamed in place.
  Py_INCREF(descr);
  entry.dtype = &dtype;
  Py_XSETREF(entry.descr, descr);
  return dtype;
}

const Dtype* find_dlpack_dtype(uint8_t type_code, uint8_t bits) {
  static const Dtype* cache[16][5] = {};
  if (type_code >= std::size(cache) || bits < 8 || !std::has_single_bit(bits)) return nullptr;
  const Dtype*& dtype = cache[type_code][std::countr_zero(bits) - 3];
  if (!dtype) [[unlikely]] {
    if (const py::object descr = call_python(callbacks.find_dlpack_dtype, type_code, bits); !descr.is_none())
      dtype = &intern_dtype(descr);
  }
  return dtype;
}

}  // namespace aiv::bindings
