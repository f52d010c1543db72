#include "model/vision/mmproj.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "formats/gguf.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The Hugging Face cache keeps a repository's files in snapshots/COMMIT, and its larger models in folders there.
std::optional<fs::path> snapshot_of(const fs::path& model) {
  for (const fs::path& folder : {model.parent_path(), model.parent_path().parent_path()}) {
    if (folder.parent_path().filename() == "snapshots") return folder;
  }
  return std::nullopt;
}

// Lower is better. BF16 is what the towers were released in.
int precision_rank(const GgufMetadata& header) {
  constexpr std::array kFileTypes = {32, 1, 0};  // BF16, F16 and F32
  const int64_t type = header.find_integer("general.file_type").value_or(-1);
  return static_cast<int>(std::ranges::find(kFileTypes, type) - kFileTypes.begin());
}

}  // namespace

std::optional<fs::path> find_mmproj(const fs::path& model, const GgufMetadata& header) {
  const std::optional<fs::path> snapshot = snapshot_of(absolute(model));
  const std::optional<std::string> name = header.find_string("general.name");
  std::vector<std::tuple<bool, int, fs::path>> found;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(snapshot.value_or(absolute(model).parent_path()), unreadable)) {
    const std::string file = to_lower(entry.path().filename().string());
    if (file.find("mmproj") == std::string::npos || !file.ends_with(".gguf")) continue;
    try {
      const GgufMetadata other = read_gguf_metadata(entry.path());
      const bool is_namesake = name && other.find_string("general.name") == name;
      if (is_namesake || snapshot) found.emplace_back(!is_namesake, precision_rank(other), entry.path());
    } catch (const Error&) {
      continue;  // A damaged file may be another model's.
    }
  }
  if (found.empty()) return std::nullopt;
  return std::get<fs::path>(std::ranges::min(found));
}

}  // namespace lockstep
