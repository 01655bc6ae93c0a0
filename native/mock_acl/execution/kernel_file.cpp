#include "mock_acl/execution/kernel_file.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cstring>
#include <vector>

#include "mock_acl/base/errors.h"
#include "mock_acl/base/system.h"
#include "mock_acl/memory/heap.h"

namespace aiv::mock {
namespace {

constexpr Elf64_Half kAscendMachine = 0x1029;
constexpr uint64_t kMaxTableBytes = 64 * MiB;

Elf64_Half get_host_machine() {
  Dl_info self{};
  dladdr(&kAscendMachine, &self);
  return static_cast<const Elf64_Ehdr*>(self.dli_fbase)->e_machine;
}

class ElfFile {
 public:
  explicit ElfFile(const std::string& path)
      : path_(path), file_([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); }) {
    struct stat status{};
    if (!file_ || fstat(file_.get(), &status) != 0) reject("cannot be read: " + format_system_error(errno));
    if (!S_ISREG(status.st_mode)) reject("is not a regular file");
    bytes_ = status.st_size;
  }

  [[noreturn]] void reject(const std::string& why) const {
    throw_acl_error(kBadValue, "kernel file ", path_, " ", why);
  }

  void require_range(uint64_t offset, uint64_t bytes) const {
    if (!fits(offset, bytes, bytes_)) reject(concat("is truncated or corrupt: it ends at byte ", bytes_));
  }

  template <typename T>
  std::vector<T> read(uint64_t offset, uint64_t bytes) const {
    require_range(offset, bytes);
    if (bytes > kMaxTableBytes) reject(concat("has a table over ", kMaxTableBytes / MiB, " MiB"));
    std::vector<T> items(bytes / sizeof(T));
    if (!file_.read(items.data(), items.size() * sizeof(T), offset)) reject("changed while it was read");
    return items;
  }

 private:
  const std::string path_;
  const FileDescriptor file_;
  uint64_t bytes_;
};

Elf64_Ehdr read_header(const ElfFile& file) {
  const Elf64_Ehdr header = file.read<Elf64_Ehdr>(0, sizeof header)[0];
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64) {
    file.reject("is not a 64-bit ELF file");
  }
  if (header.e_machine == kAscendMachine) file.reject("holds NPU code, which the mock cannot run");
  if (header.e_machine != get_host_machine() || header.e_type != ET_DYN ||
      header.e_phentsize != sizeof(Elf64_Phdr) || header.e_shentsize != sizeof(Elf64_Shdr)) {
    file.reject("is not a shared library for this machine");
  }
  return header;
}

bool is_kernel(const Elf64_Sym& symbol) {
  return ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && ELF64_ST_BIND(symbol.st_info) == STB_GLOBAL &&
         symbol.st_shndx != SHN_UNDEF;
}

// Null-terminated, even if the section is not.
std::vector<char> read_string_table(const ElfFile& file, const Elf64_Shdr& section) {
  std::vector<char> text = file.read<char>(section.sh_offset, section.sh_size);
  text.push_back('\0');
  return text;
}

// A record is a u16 type, a u16 payload length and the payload.
ParameterMetadata parse_metadata(const std::vector<char>& section) {
  constexpr uint16_t kSummaryType = 16, kParameterType = 17;
  ParameterMetadata metadata;
  struct {
    uint16_t type, payload_bytes;
  } header;
  for (size_t offset = 0; fits(offset, sizeof header, section.size()); offset += header.payload_bytes) {
    std::memcpy(&header, &section[offset], sizeof header);
    offset += sizeof header;
    if (!fits(offset, header.payload_bytes, section.size())) break;
    uint32_t words[4]{};
    std::memcpy(words, section.data() + offset, std::min<size_t>(header.payload_bytes, sizeof words));
    if (header.type == kSummaryType) metadata.count = words[0];
    if (header.type == kParameterType) metadata.by_ordinal[words[1]] = {words[2], words[3]};
  }
  return metadata;
}

}  // namespace

std::map<std::string, ParameterMetadata> read_kernels(const std::string& path) {
  const ElfFile file(path);
  const Elf64_Ehdr header = read_header(file);
  for (const auto& segment : file.read<Elf64_Phdr>(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr))) {
    file.require_range(segment.p_offset, segment.p_filesz);
  }

  std::map<std::string, ParameterMetadata> kernels;
  const auto sections = file.read<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_NOBITS) file.require_range(section.sh_offset, section.sh_size);
    if (section.sh_type != SHT_DYNSYM || section.sh_link >= sections.size()) continue;
    const std::vector<char> text = read_string_table(file, sections[section.sh_link]);
    for (const Elf64_Sym& symbol : file.read<Elf64_Sym>(section.sh_offset, section.sh_size)) {
      if (is_kernel(symbol) && symbol.st_name < text.size()) kernels.try_emplace(&text[symbol.st_name]);
    }
  }
  if (kernels.empty()) file.reject("exports no kernel");
  if (header.e_shstrndx >= sections.size()) return kernels;

  constexpr std::string_view kMetadataPrefix = ".ascend.meta.";
  const std::vector<char> section_names = read_string_table(file, sections[header.e_shstrndx]);
  for (const Elf64_Shdr& section : sections) {
    const std::string name = section.sh_name < section_names.size() ? &section_names[section.sh_name] : "";
    if (!name.starts_with(kMetadataPrefix)) continue;
    if (const auto kernel = kernels.find(name.substr(kMetadataPrefix.size())); kernel != kernels.end())
      kernel->second = parse_metadata(file.read<char>(section.sh_offset, section.sh_size));
  }
  return kernels;
}

}  // namespace aiv::mock
