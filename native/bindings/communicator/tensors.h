// PyTorch's CPU tensors through DLPack, and their autograd state. Every function needs the GIL.
#pragma once

#include "bindings/communicator/dtypes.h"
#include "communicator/device/pool.h"
#include "dlpack/dlpack.h"

namespace aiv::bindings {

// What is needed to create another tensor of the same dtype.
struct TensorKind {
  const dlpack::ExchangeApi* api = nullptr;
  uint8_t type_code = 0;
  uint8_t bits = 0;
};

// Returns the table through which instances of `type` expose their memory without a Python call, or null.
const dlpack::ExchangeApi* find_exchange_api(PyTypeObject* type);

// Creates a tensor over the lease's memory, or over `bytes` of the heap if there is no lease. Sets `data` to
// its first element.
py::object create_tensor(const TensorKind& kind, std::span<const ptrdiff_t> shape, uint64_t bytes,
                         Pool::Lease lease, std::byte*& data);

// Returns an ndarray over the memory of a DLPack capsule. Unlike np.from_dlpack it supports bf16 and fp8.
py::object view_dlpack(py::handle capsule);

// Returns `tensor.data_ptr()`.
py::object get_data_pointer(py::handle tensor);

// DLPack shows none of these properties.
bool has_negative_bit(py::handle tensor);
bool has_conjugate_bit(py::handle tensor);
bool requires_grad(py::handle tensor);
bool is_forward_ad_enabled();

// Tells autograd that the tensor is written in place.
void increment_version(py::handle tensor);

}  // namespace aiv::bindings
