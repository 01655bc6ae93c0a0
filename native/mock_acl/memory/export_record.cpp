#include "mock_acl/memory/export_record.h"

#include <fcntl.h>

#include <cinttypes>
#include <cstdio>

#include "acl/types.h"

namespace aiv::mock {
namespace {

// Returns the type of the resulting lock (F_OFD_SETLK) or of the conflicting lock (F_OFD_GETLK).
std::optional<short> control_lock(const FileDescriptor& heap_file, int command, short type, uint64_t token) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(token >> 2);
  lock.l_len = 1;
  if (fcntl(heap_file.get(), command, &lock) != 0) return std::nullopt;
  return lock.l_type;
}

}  // namespace

std::string ExportKey::text() const {
  char text[ACL_IPC_KEY_SIZE];
  snprintf(text, sizeof text, "%08x%08x%016" PRIx64 "%016" PRIx64 "%016" PRIx64, pid, fd, process_identity,
           record_offset, token);
  return text;
}

std::optional<ExportKey> ExportKey::parse(const std::string& text) {
  ExportKey key{};
  sscanf(text.c_str(), "%8x%8x%16" SCNx64 "%16" SCNx64 "%16" SCNx64, &key.pid, &key.fd, &key.process_identity,
         &key.record_offset, &key.token);
  if (key.text() != text || key.token == 0) return std::nullopt;
  return key;
}

bool lock_token(const FileDescriptor& heap_file, uint64_t token) {
  return control_lock(heap_file, F_OFD_SETLK, F_RDLCK, token).has_value();
}

void unlock_token(const FileDescriptor& heap_file, uint64_t token) {
  control_lock(heap_file, F_OFD_SETLK, F_UNLCK, token);
}

// A failed query counts as locked, since the caller would otherwise reuse the memory.
bool is_token_locked(const FileDescriptor& heap_file, uint64_t token) {
  return control_lock(heap_file, F_OFD_GETLK, F_WRLCK, token) != F_UNLCK;
}

}  // namespace aiv::mock
