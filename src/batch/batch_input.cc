#include "batch/batch_input.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/hasher.h"
#include "base/strings.h"
#include "base/text_encoding.h"

namespace lockstep {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// A line that is not UTF-8 is left for the JSON parser to refuse, so that it does not take the others with it.
std::string read_leniently(const std::filesystem::path& path) {
  std::string bytes = read_file(path);
  const bool wide = bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF") || bytes.find('\0') < 4;
  if (wide) bytes = decode_text(std::move(bytes), path.string());
  normalise_line_ends(bytes);
  return bytes;
}

}  // namespace

BatchInput::BatchInput(const std::filesystem::path& path) : text_(read_leniently(path)) {
  int64_t number = 0;
  for (std::string_view line : split(text_, '\n')) {
    ++number;
    // Concatenated files have a byte-order mark where each one begins.
    while (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (!trim(line).empty()) lines_.push_back({number, trim(line)});
  }
  if (lines_.empty()) fail("{} holds no requests", path.string());
  if (lines_.size() > 1 && nlohmann::json::accept(text_)) {
    fail("{} is one JSON value over several lines, not a request on each; `jq -c '.[]'` converts a list",
         path.string());
  }
}

std::vector<uint64_t> BatchInput::record_ids(std::string_view setup) const {
  std::vector<uint64_t> ids;
  ids.reserve(lines_.size());
  for (const Line& line : lines_) ids.push_back(Hasher().add(setup, ids.size(), line.text).value());
  return ids;
}

}  // namespace lockstep
