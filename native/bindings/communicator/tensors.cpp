#include "bindings/communicator/tensors.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "bindings/communicator/callbacks.h"

namespace aiv::bindings {
namespace {

constexpr size_t kTensorAlignment = 64;  // That of PyTorch's allocator.

// It may run on any thread, without the GIL.
void free_tensor(dlpack::ManagedTensor* managed) {
  const Pool::Lease lease(static_cast<Pool::Block*>(managed->context));
  ::operator delete(managed);
}

struct AutogradApi {
  py::handle increment_version, forward_ad_globals, forward_ad_level_name;
};

// It is not a static initializer, whose guard could deadlock with the GIL.
const AutogradApi& get_autograd_api() {
  static AutogradApi api;
  if (!api.increment_version) [[unlikely]] {
    const auto items = py::reinterpret_steal<py::tuple>(call_python(callbacks.get_autograd_api).release());
    const auto get = [&](size_t index) { return py::object(items[index]).release(); };
    api = {get(0), get(1), get(2)};
  }
  return api;
}

// Calls a function of the C API that returns a new reference, and returns whether that is True.
template <typename Function>
bool returns_true(Function function) {
  PyObject* result = nullptr;
  park_if_terminated([&] { result = function(); });
  return take_reference(result).ptr() == Py_True;
}

}  // namespace

const dlpack::ExchangeApi* find_exchange_api(PyTypeObject* type) {
  static std::vector<std::pair<PyTypeObject*, const dlpack::ExchangeApi*>> cache;
  for (const auto& [cached_type, api] : cache) {
    if (cached_type == type) return api;
  }
  const py::object capsule =
      call_python(callbacks.find_exchange_api, py::handle(reinterpret_cast<PyObject*>(type)));
  if (!PyCapsule_IsValid(capsule.ptr(), dlpack::kExchangeCapsuleName)) return nullptr;
  const auto* api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kExchangeCapsuleName));
  if (api->major_version != dlpack::kMajorVersion || !api->dltensor_from_py_object_no_sync) return nullptr;
  Py_INCREF(type);
  return cache.emplace_back(type, api).second;
}

// One allocation holds the descriptor, the shape, the strides and, without a lease, the elements.
py::object create_tensor(const TensorKind& kind, std::span<const ptrdiff_t> shape, uint64_t bytes,
                         Pool::Lease lease, std::byte*& data) {
  const size_t axes = shape.size();
  size_t capacity = lease ? 0 : bytes + kTensorAlignment;
  auto* const managed = static_cast<dlpack::ManagedTensor*>(
      ::operator new(sizeof(dlpack::ManagedTensor) + 2 * axes * sizeof(int64_t) + capacity));
  auto* const lengths = reinterpret_cast<int64_t*>(managed + 1);
  int64_t* const strides = std::ranges::copy(shape, lengths).out;
  int64_t stride = 1;
  for (size_t axis = axes; axis-- > 0; stride *= std::max<int64_t>(lengths[axis], 1)) strides[axis] = stride;

  void* payload = strides + axes;
  data =
      lease ? lease->data : static_cast<std::byte*>(std::align(kTensorAlignment, bytes, payload, capacity));
  *managed = {.major_version = dlpack::kMajorVersion,
              .minor_version = 0,
              .context = lease.release(),
              .deleter = free_tensor,
              .flags = 0,
              .tensor = {data, dlpack::kCpu, 0, static_cast<int32_t>(axes), kind.type_code, kind.bits, 1,
                         lengths, strides, 0}};
  void* object = nullptr;
  if (kind.api->managed_tensor_to_py_object_no_sync(managed, &object) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

// The capsule stays unconsumed, so its own destructor releases the memory when the view is destroyed.
py::object view_dlpack(py::handle capsule) {
  const dlpack::Tensor* tensor;
  bool writeable = true;
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kLegacyCapsuleName)) {
    tensor = static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kLegacyCapsuleName));
  } else if (PyCapsule_IsValid(capsule.ptr(), dlpack::kManagedCapsuleName)) {
    const auto* managed =
        static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kManagedCapsuleName));
    if (managed->major_version != dlpack::kMajorVersion) throw_bad_type("its DLPack version is too new");
    tensor = &managed->tensor;
    writeable = !(managed->flags & dlpack::kReadOnly);
  } else {
    throw_bad_type("it returned no DLPack capsule");
  }
  if (tensor->device_type != dlpack::kCpu)
    throw_bad_type("it is on a device of DLPack type ", tensor->device_type, ", not on the CPU");
  const Dtype* const dtype =
      tensor->lanes == 1 ? find_dlpack_dtype(tensor->type_code, tensor->bits) : nullptr;
  if (!dtype) throw_bad_type("NumPy has no dtype for its ", int{tensor->bits}, "-bit elements");

  const std::vector<npy_intp> shape(tensor->shape, tensor->shape + tensor->ndim);
  if (!tensor->data && std::ranges::count(shape, 0) == 0) throw_bad_type("it has no memory");
  std::vector<npy_intp> strides;
  for (int axis = 0; tensor->strides && axis < tensor->ndim; ++axis)
    strides.push_back(tensor->strides[axis] * static_cast<npy_intp>(dtype->bytes));
  std::byte* const data =
      tensor->data ? static_cast<std::byte*>(tensor->data) + tensor->byte_offset : nullptr;
  Py_INCREF(dtype->descr);
  py::object array =
      take_reference(PyArray_NewFromDescr(&PyArray_Type, dtype->descr, tensor->ndim, shape.data(),
                                          data && tensor->strides ? strides.data() : nullptr, data,
                                          data && writeable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (data && PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), capsule.inc_ref().ptr()))
    throw py::error_already_set();
  return array;
}

py::object get_data_pointer(py::handle tensor) { return call_method(tensor, "data_ptr"); }

bool has_negative_bit(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("is_neg");
  return returns_true([&] { return PyObject_CallMethodNoArgs(tensor.ptr(), name); });
}

bool has_conjugate_bit(py::handle tensor) { return call_method(tensor, "is_conj").cast<bool>(); }

bool requires_grad(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  return returns_true([&] { return PyObject_GetAttr(tensor.ptr(), name); });
}

bool is_forward_ad_enabled() {
  const AutogradApi& api = get_autograd_api();
  PyObject* const level = PyDict_GetItem(api.forward_ad_globals.ptr(), api.forward_ad_level_name.ptr());
  return !level || !PyLong_Check(level) ||
         PyLong_AsLong(level) >= 0;  // If unknown, Python examines the tensor.
}

void increment_version(py::handle tensor) {
  PyObject* const function = get_autograd_api().increment_version.ptr();
  returns_true([&] { return PyObject_CallOneArg(function, tensor.ptr()); });
}

}  // namespace aiv::bindings
