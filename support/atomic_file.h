// Writing files without losing any.
#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace tilefuse {

// A file that appears whole or not at all. It has no name while it is written, where the file system allows
// that, so a process that is killed leaves nothing behind. It takes the permissions of the file that it
// replaces, and whoever has that one open keeps the old contents.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }

  // Publishes the file, so that it outlasts a loss of power. Without this call nothing changes on disk.
  void commit();

 private:
  void inherit_permissions() const;
  bool link_as(const std::filesystem::path& path) const;
  void sync_folder() const;
  void check(bool succeeded) const;

  std::string name_;
  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  bool is_unnamed_ = true;
  std::string buffer_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, nullptr};
};

struct FileKind {
  std::string_view name;  // As in "a plan".
  std::string_view extension;
  std::string_view magic;  // What such a file starts with, if anything.
};

// As in PNG, the high bit and the line ending show up a transfer in text mode.
inline constexpr FileKind kPlanFiles{"a plan", ".plan", "\x89TFUSE\r\n"};

// Throws kInvalidArgument unless writing a file of this kind to `path` is harmless. Whatever is there, after
// following links, must be empty, or be of that kind by its start or its name, and must be none of `sources`.
void check_replaceable(const std::filesystem::path& path, const FileKind& kind,
                       std::span<const std::filesystem::path> sources);

}  // namespace tilefuse
