#include "bindings/communicator/rejection.h"

namespace aiv::bindings {

std::optional<Error> to_rejection(const py::error_already_set& error) {
  const auto convert = [&](ErrorKind kind, hccl::Result code) {
    return Error(kind, code, py::bytes(py::str(error.value()).attr("encode")("utf-8", "replace")));
  };
  if (error.matches(PyExc_TypeError)) return convert(ErrorKind::BadType, hccl::Result::Para);
  if (error.matches(PyExc_ValueError)) return convert(ErrorKind::BadValue, hccl::Result::Para);
  if (error.matches(PyExc_MemoryError)) return convert(ErrorKind::Runtime, hccl::Result::Oom);
  return std::nullopt;
}

void reject_and_rethrow(Communicator& communicator, const Call& call) {
  bool is_rejected = false;
  const auto reject = [&](const Error& reason) {
    const ReleasedGil unlocked;
    Error shown = communicator.reject(call, reason);
    is_rejected = true;
    return shown;
  };
  try {
    try {
      throw;
    } catch (const Error& error) {
      throw reject(error);
    } catch (const py::error_already_set& error) {
      if (const std::optional<Error> reason = to_rejection(error)) throw reject(*reason);
      reject({ErrorKind::BadValue, hccl::Result::Para, error.what()});
      throw;
    } catch (const std::bad_alloc&) {
      throw reject({ErrorKind::Runtime, hccl::Result::Oom, "out of host memory"});
    } catch (const std::exception& error) {
      reject({ErrorKind::BadValue, hccl::Result::Para, error.what()});
      throw;
    }
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    // Without the sequence number, a peer's call would match this rank's next one.
    if (!is_rejected) communicator.abort("it could not reject a call");
    throw;
  }
}

}  // namespace aiv::bindings
