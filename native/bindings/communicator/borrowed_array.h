// Exposes a Python array to the communicator, and keeps it alive meanwhile. Every function needs the GIL.
#pragma once

#include "bindings/communicator/tensors.h"
#include "communicator/device/device.h"

namespace aiv::bindings {

enum class Access { Read, Write };

class BorrowedArray {
 public:
  explicit BorrowedArray(Array& view) : view_(view) {}

  // Without `retains_storage` it assumes that no tensor gets another storage before the call returns.
  void borrow(PyObject* object, const char* name, Access access, bool retains_storage);

  // Takes the array as 1-D.
  void flatten();

  // Creates a result of the kind, dtype and shape of `input`, with `row_count` rows if that is given.
  // `is_zeroed` keeps rows that no peer writes from exposing the memory's previous contents.
  void create_result(const BorrowedArray& input, std::optional<uint64_t> row_count, Device& device,
                     bool is_pooled, bool is_zeroed);

  // These do nothing unless the array has a staging buffer.
  void copy_in() const;
  void copy_out() const;

  // The argument, or the new result.
  py::handle get_object() const { return object_; }

  // Keeps the memory valid, even if the user gives a tensor another storage.
  py::handle get_owner() const { return owner_ ? owner_ : object_; }

  bool is_tensor() const { return is_tensor_; }

  // For a tensor on an NPU.
  int32_t get_device_index() const { return owner_.attr("device_index").cast<int32_t>(); }

 private:
  bool try_view_tensor(PyObject* object);
  void view_ndarray(PyObject* array);
  void view_operand(py::object operand);
  template <typename Length>
  void set_shape(const Length* lengths, size_t axis_count);

  Array& view_;
  py::object object_;
  py::object owner_;  // A tensor's storage, or the Python operand if no fast path handles the array.
  bool has_operand_ = false;
  bool is_tensor_ = false;
  py::object descr_;        // That of the ndarray behind `view_`, if there is one.
  TensorKind tensor_kind_;  // Set by `try_view_tensor`.
  ptrdiff_t shape_[NPY_MAXDIMS];
};

// Returns the current stream of an NPU operand's device, after submitting the operators that torch has
// queued.
aclrtStream get_current_stream(py::handle operand);

// Throws if this thread is inside torch.npu.graph, where a call that needs the host would run only once.
void reject_in_npu_graph(const Device& device, const char* description);

// The array does not own `data`. If that is null, NumPy allocates.
py::object create_ndarray(void* data, std::span<const ptrdiff_t> shape, PyArray_Descr* descr);

// The memory returns to the pool when the array and its views are destroyed.
py::object create_pooled_ndarray(Pool& pool, std::span<const ptrdiff_t> shape, PyArray_Descr* descr,
                                 uint64_t bytes);

}  // namespace aiv::bindings
