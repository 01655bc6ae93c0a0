#include "mock_acl/api/entry.h"

namespace aiv::mock {

aclError translate_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const AclFailure& failure) {
    add_message(function, failure.reason);
    return failure.code;
  } catch (const std::bad_alloc&) {
    add_message(function, "the host is out of memory");
    return ACL_ERROR_RT_MEMORY_ALLOCATION;
  } catch (const std::exception& error) {
    add_message(function, error.what());
    return ACL_ERROR_RT_INTERNAL_ERROR;
  }
}

void record_call(Observer& observer, const char* function, aclError result,
                 const std::vector<std::string>& arguments) {
  observer.record(concat(R"({"call":")", function, R"(","result":)", result, R"(,"parameters":")",
                         get_declared_parameters(function), R"(","arguments":)",
                         format_json_array(arguments, std::identity{}), "}"));
}

}  // namespace aiv::mock
