#include "bindings/communicator/borrowed_array.h"

#include <algorithm>

#include "bindings/communicator/callbacks.h"

namespace aiv::bindings {
namespace {

// From this size a result comes from the pool, where peers can write it with one copy.
constexpr uint64_t kMinPooledResultBytes = 16 * KiB;

PyArrayObject* as_ndarray(py::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

// The padding of a record may hold the other fields of a multi-field view, so Python examines such an output.
bool is_directly_usable(PyArrayObject* array, Access access) {
  if (access == Access::Read) return PyArray_ISCARRAY_RO(array);
  return PyArray_ISCARRAY(array) && !PyArray_HASFIELDS(array);
}

}  // namespace

aclrtStream get_current_stream(py::handle operand) {
  return reinterpret_cast<aclrtStream>(call_method(operand, "get_stream").cast<uintptr_t>());
}

void reject_in_npu_graph(const Device& device, const char* description) {
  if (!device.kernels_address_host_memory && call_python(callbacks.is_npu_capturing).cast<bool>())
    throw_unsupported("torch.npu.graph cannot capture ", description);
}

py::object create_ndarray(void* data, std::span<const ptrdiff_t> shape, PyArray_Descr* descr) {
  Py_INCREF(descr);
  return take_reference(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(shape.size()),
                                             shape.data(), nullptr, data, data ? NPY_ARRAY_CARRAY : 0,
                                             nullptr));
}

py::object create_pooled_ndarray(Pool& pool, std::span<const ptrdiff_t> shape, PyArray_Descr* descr,
                                 uint64_t bytes) {
  Pool::Lease lease = pool.allocate(bytes);
  py::object array = create_ndarray(lease->data, shape, descr);
  py::object owner = take_reference(PyCapsule_New(lease.get(), nullptr, [](PyObject* capsule) {
    Pool::Release()(static_cast<Pool::Block*>(PyCapsule_GetPointer(capsule, nullptr)));
  }));
  static_cast<void>(lease.release());
  if (PyArray_SetBaseObject(as_ndarray(array), owner.release().ptr()) != 0) throw py::error_already_set();
  return array;
}

template <typename Length>
void BorrowedArray::set_shape(const Length* lengths, size_t axis_count) {
  view_.rows = view_.row_elements = 1;
  for (size_t axis = 0; axis < axis_count; ++axis) {
    shape_[axis] = lengths[axis];
    (axis == 0 ? view_.rows : view_.row_elements) *= static_cast<uint64_t>(lengths[axis]);
  }
  view_.shape = {shape_, axis_count};
}

void BorrowedArray::flatten() {
  const auto length = static_cast<ptrdiff_t>(view_.elements());
  set_shape(&length, 1);
}

void BorrowedArray::borrow(PyObject* object, const char* name, Access access, bool retains_storage) {
  object_ = py::reinterpret_borrow<py::object>(object);
  if (PyArray_CheckExact(object)) {
    if (is_directly_usable(as_ndarray(object), access)) [[likely]]
      return view_ndarray(object);
  } else if (try_view_tensor(object)) {
    if (retains_storage) owner_ = call_method(object_, "untyped_storage");
    return;
  }
  view_operand(call_python(callbacks.create_operand, object_, name, access == Access::Write));
}

void BorrowedArray::view_ndarray(PyObject* object) {
  PyArrayObject* const array = as_ndarray(object);
  descr_ = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyArray_DESCR(array)));
  view_.element = &get_dtype(PyArray_DESCR(array));
  view_.data = static_cast<std::byte*>(PyArray_DATA(array));
  set_shape(PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array)));
}

// Handles contiguous CPU tensors, at a fraction of the cost of creating an ndarray over them.
bool BorrowedArray::try_view_tensor(PyObject* object) {
  const dlpack::ExchangeApi* const api = find_exchange_api(Py_TYPE(object));
  if (!api || has_negative_bit(object)) return false;
  dlpack::Tensor tensor;
  if (api->dltensor_from_py_object_no_sync(object, &tensor) != 0) {
    PyErr_Clear();  // The general path reports the cause.
    return false;
  }
  if (tensor.device_type != dlpack::kCpu || tensor.lanes != 1 || tensor.ndim > NPY_MAXDIMS || !tensor.data)
    return false;
  int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.strides && tensor.strides[axis] != stride && tensor.shape[axis] != 1) return false;
  }
  set_shape(tensor.shape, static_cast<size_t>(tensor.ndim));  // A Python call may invalidate `tensor.shape`.
  if (tensor.type_code == dlpack::kComplex && has_conjugate_bit(object)) return false;
  const Dtype* const dtype = find_dlpack_dtype(tensor.type_code, tensor.bits);
  std::byte* const data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (!dtype || (reinterpret_cast<uintptr_t>(data) & (dtype->bytes - 1)) != 0) return false;
  is_tensor_ = true;
  tensor_kind_ = {api, tensor.type_code, tensor.bits};
  view_.element = dtype;
  view_.data = data;
  return true;
}

void BorrowedArray::view_operand(py::object operand) {
  owner_ = std::move(operand);
  has_operand_ = true;
  is_tensor_ = !owner_.attr("tensor").is_none();
  view_.is_staged = owner_.attr("is_staged").cast<bool>();
  view_.on_device = owner_.attr("on_device").cast<bool>();
  if (!view_.on_device) return view_ndarray(owner_.attr("buffer").ptr());

  view_.data = reinterpret_cast<std::byte*>(owner_.attr("address").cast<uintptr_t>());
  view_.element = &get_dtype(reinterpret_cast<PyArray_Descr*>(owner_.attr("dtype").ptr()));
  std::vector<ptrdiff_t> shape;
  for (const py::handle length : owner_.attr("shape")) shape.push_back(length.cast<ptrdiff_t>());
  if (shape.size() > std::size(shape_))
    throw_bad_value("a tensor has ", shape.size(), " axes, but at most ", std::size(shape_),
                    " are supported");
  set_shape(shape.data(), shape.size());
}

void BorrowedArray::create_result(const BorrowedArray& input, std::optional<uint64_t> row_count,
                                  Device& device, bool is_pooled, bool is_zeroed) {
  const Array& x = input.view_;
  const uint64_t rows = row_count.value_or(x.rows);
  std::ranges::copy(x.shape, shape_);
  shape_[0] = static_cast<ptrdiff_t>(rows);
  const std::span<const ptrdiff_t> shape{shape_, x.shape.empty() && row_count ? 1 : x.shape.size()};

  if (x.on_device) {
    py::list lengths;
    for (const ptrdiff_t length : shape) lengths.append(length);
    view_operand(call_python(input.owner_.attr("create_result"), lengths, is_zeroed));
    object_ = owner_.attr("tensor");
    return;
  }
  const uint64_t bytes = rows * x.row_elements * x.element->bytes;
  is_pooled |= device.kernels_address_host_memory && bytes >= kMinPooledResultBytes;
  is_tensor_ = input.is_tensor_;
  if (input.tensor_kind_.api) {
    Pool::Lease lease = is_pooled ? device.host_pool.allocate(bytes) : nullptr;
    object_ = create_tensor(input.tensor_kind_, shape, bytes, std::move(lease), view_.data);
  } else {
    auto* const descr = reinterpret_cast<PyArray_Descr*>(input.descr_.ptr());
    object_ = is_pooled ? create_pooled_ndarray(device.host_pool, shape, descr, bytes)
                        : create_ndarray(nullptr, shape, descr);
    view_.data = static_cast<std::byte*>(PyArray_DATA(as_ndarray(object_)));
    if (is_tensor_) {
      owner_ = object_;
      object_ = call_python(input.owner_.attr("wrap_result"), owner_);
    }
  }
  view_.element = x.element;
  view_.shape = shape;
  view_.rows = rows;
  view_.row_elements = x.row_elements;
  if (is_zeroed) std::fill_n(view_.data, bytes, std::byte{});
}

void BorrowedArray::copy_in() const {
  if (has_operand_ && view_.is_staged) call_method(owner_, "copy_in");
}

void BorrowedArray::copy_out() const {
  if (has_operand_ && view_.is_staged) call_method(owner_, "copy_out");
}

}  // namespace aiv::bindings
