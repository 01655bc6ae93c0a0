// Conversions between plain CPU tensors and NumPy arrays through DLPack's C table. A small dispatch makes
// eight of them, and through PyTorch's Python API they would cost more than the rest of the call. Both return
// None for what they do not support.
#include "bindings/communicator/borrowed_array.h"
#include "bindings/moe/arrays.h"

namespace aiv::bindings {
namespace {

// A vector or matrix with its shape and strides, and the array that owns its memory.
struct ExportedArray : dlpack::ManagedTensor {
  int64_t lengths[2], strides[2];
  PyObject* owner;
};

void free_exported_array(dlpack::ManagedTensor* managed) {
  const std::unique_ptr<ExportedArray> exported(static_cast<ExportedArray*>(managed));
  if (!Py_IsInitialized()) return;
  PyGILState_STATE state;
  park_if_terminated([&] { state = PyGILState_Ensure(); });
  Py_DECREF(exported->owner);
  PyGILState_Release(state);
}

std::optional<uint8_t> find_type_code(const py::dtype& dtype) {
  constexpr uint8_t kInt = 0, kFloat = 2, kBFloat = 4;
  if (dtype.byteorder() == '>') return std::nullopt;
  if (dtype.kind() == 'i') return kInt;
  if (std::string_view("efd").find(dtype.char_()) != std::string_view::npos) return kFloat;
  if (dtype.char_() == 'E' && dtype.itemsize() == 2) return kBFloat;
  return std::nullopt;
}

py::object view_array_as_tensor(const py::array& array, const py::type& tensor_type) {
  const dlpack::ExchangeApi* const api =
      find_exchange_api(reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
  const std::optional<uint8_t> type_code = find_type_code(array.dtype());
  const auto axes = static_cast<int32_t>(array.ndim());
  if (!api || !type_code || axes < 1 || axes > 2 || !(array.flags() & py::array::c_style) ||
      !array.writeable() || array.size() == 0) {
    return py::none();
  }
  const int64_t width = axes == 2 ? array.shape(1) : 1;
  auto* const exported = new ExportedArray{{}, {array.shape(0), width}, {width, 1}, array.inc_ref().ptr()};
  exported->major_version = dlpack::kMajorVersion;
  exported->deleter = free_exported_array;
  exported->tensor = {const_cast<void*>(array.data()),
                      dlpack::kCpu,
                      0,
                      axes,
                      *type_code,
                      static_cast<uint8_t>(8 * array.itemsize()),
                      1,
                      exported->lengths,
                      exported->strides,
                      0};
  void* tensor = nullptr;
  if (api->managed_tensor_to_py_object_no_sync(exported, &tensor) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

// The view is C-contiguous, and holds the tensor's storage.
py::object view_tensor_as_array(py::handle object) {
  const dlpack::ExchangeApi* const api = find_exchange_api(Py_TYPE(object.ptr()));
  if (!api) return py::none();
  dlpack::Tensor tensor;
  if (api->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return py::none();
  }
  if (tensor.device_type != dlpack::kCpu || tensor.lanes != 1 || tensor.type_code == dlpack::kComplex ||
      !tensor.data || tensor.ndim < 1 || tensor.ndim > 2 || has_negative_bit(object)) {
    return py::none();
  }
  const ptrdiff_t shape[] = {tensor.shape[0], tensor.ndim == 2 ? tensor.shape[1] : 1};
  const bool is_contiguous = !tensor.strides || ((shape[0] == 1 || tensor.strides[0] == shape[1]) &&
                                                 (shape[1] == 1 || tensor.strides[1] == 1));
  const Dtype* const dtype = find_dlpack_dtype(tensor.type_code, tensor.bits);
  if (!is_contiguous || !dtype) return py::none();

  static PyObject* const method = PyUnicode_InternFromString("untyped_storage");
  PyObject* storage = nullptr;
  park_if_terminated([&] { storage = PyObject_CallMethodNoArgs(object.ptr(), method); });
  py::object owner = take_reference(storage);
  py::object array = create_ndarray(static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                                    std::span(shape, tensor.ndim), dtype->descr);
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr()) != 0)
    throw py::error_already_set();
  return array;
}

}  // namespace

void bind_tensor_views(py::module_ module) {
  module.def("view_array_as_tensor", &view_array_as_tensor)
      .def("view_tensor_as_array", &view_tensor_as_array);
}

}  // namespace aiv::bindings
