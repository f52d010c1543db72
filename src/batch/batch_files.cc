#include "batch/batch_files.h"

#define XXH_INLINE_ALL
#include <fcntl.h>
#include <sys/file.h>
#include <xxhash.h>

#include <cerrno>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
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
    // Joined files have a mark at each joint.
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
  const uint64_t seed = XXH3_64bits(setup.data(), setup.size());
  std::vector<uint64_t> ids;
  ids.reserve(lines_.size());
  for (const Line& line : lines_)
    ids.push_back(XXH3_64bits_withSeed(line.text.data(), line.text.size(), seed + ids.size()));
  return ids;
}

std::string record_name(uint64_t id) { return fmt::format("{:016x}", id); }
std::string record_opening(uint64_t id) { return fmt::format(R"({{"id":"batch_req_{}")", record_name(id)); }

BatchOutput::BatchOutput(std::filesystem::path path) : path_(std::move(path)) {
  if (path_ == "-") return;
  file_.emplace(path_, O_WRONLY | O_CREAT | O_APPEND);
  is_regular_ = std::filesystem::is_regular_file(path_);
  if (is_regular_ && flock(file_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another batch is writing {}", path_.string());
  }
}

size_t BatchOutput::resume(const std::vector<uint64_t>& ids) {
  if (!file_ || !is_regular_ || file_->size() == 0) return 0;
  const MappedFile mapped(path_);
  // A crash can leave zeros where the last blocks were to go.
  const std::string_view text = mapped.text().substr(0, mapped.text().find_last_not_of('\0') + 1);
  size_t kept_records = 0;
  size_t kept_bytes = 0;
  for (size_t index = 0, start = 0; start < text.size(); ++index) {
    const size_t end = std::min(text.find('\n', start), text.size());
    const std::string_view record = text.substr(start, end - start);
    const std::string opening = index < ids.size() ? record_opening(ids[index]) : "";
    const bool torn = end == text.size();
    if (opening.empty() || !(record.starts_with(opening) || (torn && opening.starts_with(record)))) {
      fail("line {} of {} is not the result of this input, model and options; choose another file or pass --overwrite",
           index + 1, path_.string());
    }
    start = end + 1;
    if (kept_records == index && !torn && !record.substr(opening.size()).starts_with(kRetriedErrorOpening)) {
      ++kept_records;
      kept_bytes = start;
    }
  }
  if (kept_bytes < mapped.size()) file_->truncate(kept_bytes);
  return kept_records;
}

void BatchOutput::clear() {
  if (file_ && is_regular_) file_->truncate(0);
}

void BatchOutput::append(std::string_view records) {
  if (file_) {
    file_->write(records);
  } else {
    write_stdout(records);
  }
}

void BatchOutput::finish() {
  if (file_ && is_regular_) file_->sync();
}

}  // namespace lockstep
