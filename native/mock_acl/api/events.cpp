// Events.
#include "mock_acl/api/entry.h"
#include "mock_acl/execution/event.h"

using namespace aiv::mock;

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return handle_call(__func__, std::tuple{event, flag}, [=] {
    constexpr uint32_t kCombinableFlags = 0xf;
    require(event, "event");
    if (flag == ACL_EVENT_IPC)
      throw_acl_error(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the mock has no IPC events");
    if (flag == 0 || flag > kCombinableFlags)
      throw_acl_error(kBadValue, "flag must be a combination of 1, 2, 4 and 8, not ", flag);
    const Context& context = current_context();
    *event = table<Event>().create([&](Event& created) { created.open(context, flag); }).handle;
  });
}

// Queued tasks share the record, not the event, so they are unaffected.
aclError aclrtDestroyEvent(aclrtEvent event) {
  return handle_call(__func__, std::tuple{event}, [=] {
    require(event, "event");
    if (!table<Event>().destroy(event, [](Event&) {})) HandleTable<Event>::reject_invalid(event);
  });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return handle_call(__func__, std::tuple{event, stream},
                     [=] { table<Event>().at(event).record(get_own_stream(stream)); });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return handle_call(__func__, std::tuple{stream, event},
                     [=] { table<Event>().at(event).enqueue_wait(get_own_stream(stream)); });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return handle_call(__func__, std::tuple{event, status}, [=] {
    require(status, "status");
    *status = table<Event>().at(event).poll() ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                              : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  });
}

aclError aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout) {
  return handle_call(__func__, std::tuple{event, timeout}, [=]() -> aclError {
    Event& target = table<Event>().at(event);
    validate_timeout(timeout);
    return target.synchronize(timeout) ? ACL_SUCCESS : ACL_ERROR_RT_EVENT_SYNC_TIMEOUT;
  });
}
