// What an exporter and its importers share: the key, and the record in the exporter's heap that it names.
//
// An importer holds a read lock on one byte of the heap file, chosen by the export's token, for as long as it
// has the memory mapped; the system drops it if the importer dies. The importer locks and then reads the
// record. The owner erases the record and then looks for locks. So either the import is rejected or the owner
// sees it, and keeps the pages from being reused while a peer still accesses them.
#pragma once

#include <optional>
#include <string>

#include "mock_acl/base/hardware.h"

namespace aiv::mock {

struct ExportKey {
  uint32_t pid;
  uint32_t fd;
  uint64_t process_identity;
  uint64_t record_offset;
  uint64_t token;

  std::string text() const;  // 64 characters.
  static std::optional<ExportKey> parse(const std::string& text);
};

struct AllowedImporter {
  static constexpr uint32_t kSameServer = UINT32_MAX;

  int32_t pid;
  uint32_t superpod_device_id;
  uint64_t start_time;  // Excludes a later process with the same pid.

  bool operator==(const AllowedImporter&) const = default;
};

// `importer_count` entries of AllowedImporter follow it.
struct ExportRecord {
  static constexpr uint32_t kMaxImporters = 32768;

  uint64_t token;
  uint64_t heap_offset;
  uint64_t bytes;
  uint64_t identity_address;  // Where the owner keeps its process_identity().
  Placement placement;
  uint32_t open_to_all;
  uint32_t importer_count;
};

// A read lock on the byte that `token` selects, owned by the open file description.
bool lock_token(const FileDescriptor& heap_file, uint64_t token);
void unlock_token(const FileDescriptor& heap_file, uint64_t token);
bool is_token_locked(const FileDescriptor& heap_file, uint64_t token);

}  // namespace aiv::mock
