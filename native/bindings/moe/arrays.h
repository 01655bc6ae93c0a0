// NumPy arrays as the row views of native/moe. All of it needs the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>

#include "bindings/module.h"
#include "bindings/released_gil.h"
#include "moe/buffer_cache.h"
#include "moe/permutation.h"

namespace aiv::bindings {

using OptionalArray = std::optional<py::array>;

// A vector has one element per row. They throw unless the array is C-contiguous and has 1 or 2 dimensions.
moe::ByteRows view_bytes(const py::array& array);
moe::FloatRows view_floats(const py::array& array);
moe::FloatRows view_writable_floats(const py::array& array);

// Takes a C-contiguous int32, int64 or uint64 array of shape [tokens, top_k].
moe::Choices read_expert_ids(const py::array& expert_ids, int64_t expert_count);

py::array allocate_cached_array(moe::BufferCache& cache, const py::dtype& dtype,
                                std::vector<py::ssize_t> shape);

template <typename Integer>
py::array_t<int64_t> to_int64_array(std::span<const Integer> values, std::vector<py::ssize_t> shape) {
  py::array_t<int64_t> array(std::move(shape));
  std::ranges::copy(values, array.mutable_data());
  return array;
}

void bind_tensor_views(py::module_ module);
void bind_token_routing(py::module_ module);

}  // namespace aiv::bindings
