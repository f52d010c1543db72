#include "base/confined_folder.h"

#include <algorithm>
#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "base/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Empty if there is no such file.
fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

fs::file_type type_of(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type();
}

}  // namespace

ConfinedFolder::ConfinedFolder(const fs::path& root) : root_(real_path(root)) {
  if (type_of(root_) != fs::file_type::directory) fail<UsageError>("there is no folder {}", root.string());
}

bool ConfinedFolder::holds(const fs::path& real) const {
  return std::mismatch(root_.begin(), root_.end(), real.begin(), real.end()).first == root_.end();
}

fs::path ConfinedFolder::find(std::string_view name, fs::file_type type, const char* noun) const {
  // Dots are resolved as text first: a path that leaves and comes back would show which folders exist outside.
  fs::path real = real_path((root_ / name).lexically_normal());
  const bool is_name = !name.empty() && name.find('\0') == std::string_view::npos;
  if (!is_name || !holds(real) || type_of(real) != type) {
    fail<UsageError>("there is no {} \"{:.500}\" inside {}", noun, name, root_.string());
  }
  return real;
}

fs::path ConfinedFolder::resolve_file(std::string_view name) const {
  return find(name, fs::file_type::regular, "file");
}

fs::path ConfinedFolder::resolve(std::string_view name) const {
  fs::path real = find(name, fs::file_type::directory, "folder");
  check_contents(real);
  return real;
}

void ConfinedFolder::check_contents(const fs::path& folder) const {
  std::set<fs::path> seen{folder};
  for (std::vector<fs::path> unread{folder}; !unread.empty();) {
    const fs::path current = unread.back();
    unread.pop_back();
    std::error_code error;
    for (fs::directory_iterator entry(current, error), end; !error && entry != end; entry.increment(error)) {
      std::error_code gone;  // A trainer may be removing its temporary files.
      const bool is_link = entry->is_symlink(gone);
      const fs::path real = is_link ? real_path(entry->path()) : entry->path();
      if (!holds(real)) {
        fail<UsageError>("{} is a link to nothing inside {}", entry->path().string(), root_.string());
      }
      const fs::file_type type = type_of(real);
      if (type == fs::file_type::directory) {
        if (seen.insert(real).second) unread.push_back(real);
      } else if (type != fs::file_type::regular && type != fs::file_type::not_found) {
        fail<UsageError>("{} is neither a file nor a folder", entry->path().string());
      }
    }
    if (error) fail<UsageError>("cannot list {}: {}", current.string(), error.message());
  }
}

}  // namespace lockstep
