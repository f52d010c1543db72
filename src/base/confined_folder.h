#pragma once

#include <filesystem>
#include <string_view>

namespace lockstep {

// A folder in which clients may name subfolders, and outside of which they may have nothing read.
class ConfinedFolder {
 public:
  // Throws UsageError unless `root` is a folder.
  explicit ConfinedFolder(const std::filesystem::path& root);

  const std::filesystem::path& root() const { return root_; }

  // The real path of a subfolder, given absolutely or relative to the root. All that lies below it, through any links,
  // is a plain file or a folder inside the root. So a name that one of its files gives, such as a shard's, is safe once
  // it passes stays_inside_folder(). Throws UsageError, which tells nothing of what exists outside.
  std::filesystem::path resolve(std::string_view name) const;
  // The same for a plain file.
  std::filesystem::path resolve_file(std::string_view name) const;

 private:
  std::filesystem::path find(std::string_view name, std::filesystem::file_type type, const char* noun) const;
  bool holds(const std::filesystem::path& real) const;
  void check_contents(const std::filesystem::path& folder) const;

  std::filesystem::path root_;
};

}  // namespace lockstep
