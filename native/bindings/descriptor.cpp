// CallDescriptor, for the layers that compare calls over a transport of their own.
#include <pybind11/stl.h>

#include "bindings/module.h"
#include "communicator/peers/call_descriptor.h"

namespace aiv::bindings {
namespace {

// A longer sequence is reported by its first differing entry.
constexpr size_t kMaxShapeAxes = 8;

using FieldValue = std::variant<std::string, std::vector<int64_t>>;

py::bytes encode_descriptor(const CallDescriptor& descriptor) {
  return {reinterpret_cast<const char*>(&descriptor), sizeof(descriptor)};
}

py::bytes encode_call(const std::string& operation,
                      const std::vector<std::pair<std::string, FieldValue>>& fields) {
  if (fields.size() > CallDescriptor::kMaxFields) {
    throw_bad_value("a call descriptor has at most ", CallDescriptor::kMaxFields, " fields, not ",
                    fields.size());
  }
  CallDescriptor descriptor{};
  descriptor.reset(operation, hash_text(operation));
  for (const auto& [name, value] : fields) {
    if (name.size() > FieldName::kMaxBytes) {
      throw_bad_value("the field name '", name, "' has more than ", FieldName::kMaxBytes, " bytes");
    }
    if (const auto* text = std::get_if<std::string>(&value)) {
      descriptor.add_text(FieldName(name), *text, hash_text(*text));
    } else if (const auto& values = std::get<1>(value); values.size() > kMaxShapeAxes) {
      descriptor.add_list(FieldName(name), values);
    } else {
      descriptor.add_shape(FieldName(name), values, hash_text(format_shape(values)));
    }
  }
  return encode_descriptor(descriptor);
}

py::bytes encode_rejection(const std::string& reason) {
  CallDescriptor descriptor{};
  descriptor.set_rejection(reason);
  return encode_descriptor(descriptor);
}

// Returns bytes, as a truncated value may end within a UTF-8 character.
std::optional<py::bytes> find_encoded_mismatch(const std::vector<std::string>& encoded) {
  std::vector<CallDescriptor> descriptors;
  for (const std::string& bytes : encoded) descriptors.push_back(CallDescriptor::parse(bytes));
  return find_mismatch(descriptors);
}

}  // namespace

void bind_descriptor(py::module_ module) {
  module.attr("DESCRIPTOR_BYTES") = sizeof(CallDescriptor);
  module.attr("REJECTION_FINGERPRINT") = CallDescriptor::kRejectionFingerprint;
  module.def("encode_call", &encode_call);
  module.def("encode_rejection", &encode_rejection);
  module.def("get_fingerprint", [](const std::string& encoded) {
    return static_cast<int64_t>(CallDescriptor::parse(encoded).get_fingerprint());
  });
  module.def("find_mismatch", &find_encoded_mismatch);
  module.def("compute_checksum", [](int64_t fingerprint, uint32_t rank, uint32_t size,
                                    const std::vector<uint64_t>& send_counts,
                                    const std::vector<uint64_t>& recv_counts) {
    if (rank >= size) throw_bad_value("rank=", rank, " is out of range for size=", size);
    return compute_checksum(static_cast<uint64_t>(fingerprint), rank, size, send_counts, recv_counts);
  });
  module.def("find_count_mismatch", &find_count_mismatch);
}

}  // namespace aiv::bindings
