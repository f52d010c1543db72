#include <filesystem>

#include "hub/hub.h"
#include "hub/listing.h"

namespace lockstep {

// Repositories keep each quant's parts in a folder of their own, and some keep the heads in MTP.
std::string find_draft_head(const std::string& model) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::is_regular_file(model, error)) return "";
  const fs::path path = fs::absolute(model).lexically_normal();
  Listing listing = {{path, {}}};
  for (const fs::path& root : {path.parent_path(), path.parent_path().parent_path()}) {
    for (const fs::path& folder : {root, root / "MTP"}) {
      for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
        if (!entry->path().filename().string().starts_with("mtp-")) continue;
        const uintmax_t size = entry->file_size(error);
        if (!error) listing[entry->path()] = {size};
      }
    }
  }
  return choose_draft_head(listing, path);
}

}  // namespace lockstep
