// Streams and graphs.
#include "mock_acl/api/entry.h"
#include "mock_acl/execution/graph.h"

using namespace aiv::mock;

namespace {

constexpr uint32_t kLowestPriority = 7;

void create_in_current_context(aclrtStream* stream, const StreamOptions& options) {
  require(stream, "stream");
  *stream = create_stream(current_context(), options).handle;
}

// Callers poll with short timeouts, so a timeout adds no error message.
inline aclError synchronize(aclrtStream handle, int32_t timeout_ms) {
  validate_timeout(timeout_ms);
  Stream& stream = get_stream(handle);
  current_context();
  return stream.synchronize(timeout_ms) ? ACL_SUCCESS : ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
}

inline std::atomic<uint32_t>& get_stored_attribute(Stream& stream, aclrtStreamAttr attribute) {
  switch (attribute) {
    case ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK:
      return stream.overflow_check;
    case ACL_STREAM_ATTR_USER_CUSTOM_TAG:
      return stream.user_tag;
    case ACL_STREAM_ATTR_CACHE_OP_INFO:
      return stream.cache_op_info;
    case ACL_STREAM_ATTR_PRIORITY:
      return stream.priority;
    default:
      throw_acl_error(kBadValue, "unknown stream attribute ", attribute);
  }
}

void set_failure_mode(Context& context, uint64_t mode) {
  if (mode > ACL_STOP_ON_FAILURE) throw_acl_error(kBadValue, "unknown failure mode ", mode);
  if (mode == ACL_CONTINUE_ON_FAILURE && context.stop_on_failure) {
    throw_acl_error(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "a context cannot leave stop mode");
  }
  context.stop_on_failure = mode == ACL_STOP_ON_FAILURE;
}

}  // namespace

aclError aclrtCreateStream(aclrtStream* stream) {
  return handle_call(__func__, std::tuple{stream}, [=] { create_in_current_context(stream, {}); });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t priority, uint32_t flag) {
  return handle_call(__func__, std::tuple{stream, priority, flag}, [=] {
    create_in_current_context(stream, {.fast_launch = (flag & ACL_STREAM_FAST_LAUNCH) != 0,
                                       .priority = std::min(priority, kLowestPriority)});
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return handle_call(__func__, std::tuple{stream}, [=] {
    require(stream, "stream");
    const Stream& target = get_own_stream(stream);
    target.require_not_capturing();
    if (target.is_default() || !destroy_stream(stream)) HandleTable<Stream>::reject_invalid(stream);
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return handle_call(__func__, std::tuple{stream}, [=] { return synchronize(stream, Stream::kNoLimit); });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
  return handle_call(__func__, std::tuple{stream, timeout}, [=] { return synchronize(stream, timeout); });
}

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  return handle_call(__func__, std::tuple{stream, status}, [=] {
    require(status, "status");
    Stream& queried = get_stream(stream);
    current_context();
    *status = queried.poll() ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  });
}

aclError aclrtStreamAbort(aclrtStream stream) {
  return handle_call(__func__, std::tuple{stream}, [=] { get_own_stream(stream).abort(); });
}

aclError aclrtGetStreamAttribute(aclrtStream stream, aclrtStreamAttr stmAttrType,
                                 aclrtStreamAttrValue* value) {
  return handle_call(__func__, std::tuple{stream, stmAttrType, value}, [=] {
    require(value, "value");
    Stream& source = get_stream(stream);
    if (stmAttrType == ACL_STREAM_ATTR_FAILURE_MODE) {
      value->failureMode = source.context().stop_on_failure;
    } else {
      value->reserve[0] = get_stored_attribute(source, stmAttrType);
    }
  });
}

aclError aclrtSetStreamAttribute(aclrtStream stream, aclrtStreamAttr stmAttrType,
                                 aclrtStreamAttrValue* value) {
  return handle_call(__func__, std::tuple{stream, stmAttrType, value}, [=] {
    require(value, "value");
    Stream& target = get_stream(stream);
    if (stmAttrType == ACL_STREAM_ATTR_FAILURE_MODE) {
      return set_failure_mode(target.context(), value->failureMode);
    }
    const uint32_t word = value->reserve[0];
    const bool is_switch =
        stmAttrType == ACL_STREAM_ATTR_CACHE_OP_INFO || stmAttrType == ACL_STREAM_ATTR_FLOAT_OVERFLOW_CHECK;
    if (is_switch && word > 1) throw_acl_error(kBadValue, "the value must be 0 or 1, not ", word);
    get_stored_attribute(target, stmAttrType) =
        stmAttrType == ACL_STREAM_ATTR_PRIORITY ? std::min(word, kLowestPriority) : word;
  });
}

aclError aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc fn, void* args) {
  return handle_call(__func__, std::tuple{stream, fn, args}, [=] {
    if (!fn) throw_acl_error(kBadValue, "fn is null");
    Stream& target = get_own_stream(stream);
    target.context().require_running();
    target.submit([=](Task& task) {
      task.kind = Task::Kind::HostFunction;
      task.host_function = fn;
      task.host_argument = args;
      task.record = nullptr;
    });
  });
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  return handle_call(__func__, std::tuple{mode}, [=] {
    require(mode, "mode");
    if (*mode > ACL_MODEL_RI_CAPTURE_MODE_RELAXED) throw_acl_error(kBadValue, "unknown mode ", *mode);
    current_context();
    std::swap(*mode, thread_capture_mode);
  });
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode) {
  return handle_call(__func__, std::tuple{stream, mode}, [=] {
    require(stream, "stream");
    if (mode > ACL_MODEL_RI_CAPTURE_MODE_RELAXED) throw_acl_error(kBadValue, "unknown mode ", mode);
    begin_capture(get_own_stream(stream), mode);
  });
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI* modelRI) {
  return handle_call(__func__, std::tuple{stream, status, modelRI}, [=] {
    if (!status) require(modelRI, "status is null, and modelRI");
    Stream& source = table<Stream>().at(stream);
    if (status) *status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
    if (modelRI) *modelRI = nullptr;
    if (!source.capturing()) [[likely]]
      return;
    const std::shared_ptr<Capture> capture = source.get_capture();
    if (capture && modelRI) *modelRI = capture->graph;
    if (capture && status) {
      *status =
          capture->invalidated ? ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED : ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE;
    }
  });
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* modelRI) {
  return handle_call(__func__, std::tuple{stream, modelRI}, [=] {
    require(stream, "stream");
    require(modelRI, "modelRI", kBadValue);
    *modelRI = nullptr;
    *modelRI = end_capture(get_own_stream(stream));
  });
}

aclError aclmdlRIExecuteAsync(aclmdlRI modelRI, aclrtStream stream) {
  return handle_call(__func__, std::tuple{modelRI, stream}, [=] {
    require(modelRI, "modelRI");
    replay_graph(modelRI, get_own_stream(stream));
  });
}

aclError aclmdlRIDestroy(aclmdlRI modelRI) {
  return handle_call(__func__, std::tuple{modelRI}, [=] { destroy_graph(modelRI); });
}

// A device shows the label in its debug dumps; the mock shows it in recordings.
aclError aclrtCacheLastTaskExtendInfo(const char* extendInfoPtr, size_t infoSize) {
  constexpr size_t kMaxLabelBytes = 4096;
  const std::string_view label(extendInfoPtr, extendInfoPtr ? std::min(infoSize, kMaxLabelBytes) : 0);
  return handle_call(__func__, std::tuple{label, infoSize}, [=] {
    if (label.empty()) throw_acl_error(kBadValue, "the label is null or empty");
    require_readable(label.data(), label.size(), 1, "the label");
    current_context();
    if (!last_task_was_captured) {
      throw_acl_error(ACL_ERROR_RT_INTERNAL_ERROR, "this thread's last task is not part of a graph");
    }
  });
}
