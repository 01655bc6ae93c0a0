// NumPy's dtypes as the communicator's Elements. Every function needs the GIL.
#pragma once

#include "bindings/communicator/numpy_api.h"
#include "communicator/types/call.h"

namespace aiv::bindings {

struct Dtype : Element {
  PyArray_Descr* descr;  // The canonical descriptor, whichever one was seen first. Null if Kind::Opaque.
};

// `descr` must be in native byte order. Throws if its arrays hold references rather than data.
const Dtype& get_dtype(PyArray_Descr* descr);

// Returns null if NumPy has no such type.
const Dtype* find_dlpack_dtype(uint8_t type_code, uint8_t bits);

}  // namespace aiv::bindings
