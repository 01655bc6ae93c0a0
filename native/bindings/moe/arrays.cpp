#include "bindings/moe/arrays.h"

namespace aiv::bindings {
namespace {

moe::FloatType get_float_type(const py::dtype& dtype) {
  if (dtype.char_() == 'f') return moe::kFloat32;
  if (dtype.char_() == 'd') return moe::kFloat64;
  if (dtype.char_() == 'e') return moe::kFloat16;
  if (dtype.char_() == 'E' && dtype.itemsize() == 2) return moe::kBFloat16;  // ml_dtypes' type character.
  throw_bad_type("rows must be float32, float64, float16 or bfloat16");
}

int64_t get_width(const py::array& array) { return array.ndim() == 2 ? array.shape(1) : 1; }

}  // namespace

moe::ByteRows view_bytes(const py::array& array) {
  if (array.ndim() < 1 || array.ndim() > 2 || !(array.flags() & py::array::c_style) ||
      array.dtype().byteorder() == '>') {
    throw_bad_value("rows must be C-contiguous vectors or matrices in native byte order");
  }
  return {static_cast<std::byte*>(const_cast<void*>(array.data())), array.shape(0),
          get_width(array) * array.itemsize()};
}

moe::FloatRows view_floats(const py::array& array) {
  return {view_bytes(array), get_width(array), get_float_type(array.dtype())};
}

moe::FloatRows view_writable_floats(const py::array& array) {
  if (!array.writeable()) throw_bad_value("out is read-only");
  return view_floats(array);
}

moe::Choices read_expert_ids(const py::array& expert_ids, int64_t expert_count) {
  const moe::ByteRows rows = view_bytes(expert_ids);
  const auto validate = [&]<typename Id>(Id) {
    if (reinterpret_cast<uintptr_t>(rows.data) % alignof(Id) != 0)
      throw_bad_value("expert_ids is not aligned");
    return moe::validate_expert_ids(reinterpret_cast<const Id*>(rows.data), rows.row_count,
                                    get_width(expert_ids), expert_count);
  };
  const char kind = expert_ids.dtype().kind();
  if (kind == 'i' && expert_ids.itemsize() == 8) return validate(int64_t{});
  if (kind == 'i' && expert_ids.itemsize() == 4) return validate(int32_t{});
  if (kind == 'u' && expert_ids.itemsize() == 8) return validate(uint64_t{});
  throw_bad_type("expert_ids must be int32, int64 or uint64");
}

py::array allocate_cached_array(moe::BufferCache& cache, const py::dtype& dtype,
                                std::vector<py::ssize_t> shape) {
  py::ssize_t bytes = dtype.itemsize();
  for (const py::ssize_t length : shape) {
    if (length < 0 || __builtin_mul_overflow(bytes, length, &bytes)) throw std::bad_alloc();
  }
  if (static_cast<uint64_t>(bytes) < moe::BufferCache::kMinBytes) return py::array(dtype, std::move(shape));
  using Buffer = moe::BufferCache::Buffer;
  std::unique_ptr<Buffer> buffer = cache.allocate(bytes);
  const py::capsule owner(buffer.get(), [](void* owned) { delete static_cast<Buffer*>(owned); });
  return py::array(dtype, std::move(shape), buffer.release()->data, owner);
}

}  // namespace aiv::bindings
