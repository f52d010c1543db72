#include "batch/batch_output.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kLeastMergeInterval{2};
// A merge copies the whole file, so it waits until that takes at most a tenth of the run.
constexpr int kWorkPerMerge = 9;

// `rest` follows the record's id. A crash can leave zeros in the middle of a file.
bool is_good(std::string_view rest, int context) {
  if (rest.starts_with(kRetriedErrorOpening) || !trim(rest).ends_with('}') || rest.find('\0') != rest.npos)
    return false;
  if (!rest.starts_with(kContextOpening)) return true;
  int limit = 0;
  std::from_chars(rest.data() + kContextOpening.size(), rest.data() + rest.size(), limit);
  return limit >= context;
}

// `rest` is the file from the foreign record on.
std::string why_foreign(std::string_view rest, const BatchIdentity& batch) {
  constexpr std::string_view kKey = R"("system_fingerprint":")";
  if (const size_t at = rest.find(kKey); at != rest.npos) {
    const std::string_view value = rest.substr(at + kKey.size());
    const std::string_view other = value.substr(0, value.find('"'));
    if (other != batch.fingerprint && std::ranges::count(batch.adapter_fingerprints, other) == 0) {
      return fmt::format(
          "was written under the fingerprint {:.40}, and this run has {}: the model, an adapter, the template, a "
          "numerics option, the device or the release of Lockstep has changed, so the results could differ",
          other, batch.fingerprint);
    }
  }
  return "is not the result of this input, model, --lora and --date";
}

}  // namespace

std::string record_name(uint64_t id) { return fmt::format("{:016x}", id); }
std::string record_opening(uint64_t id) { return fmt::format(R"({{"id":"batch_req_{}")", record_name(id)); }

BatchOutput::BatchOutput(std::filesystem::path path) : path_(std::move(path)) {
  if (path_ != "-") open();
}

void BatchOutput::open() {
  auto file = std::make_unique<File>(path_, O_WRONLY | O_CREAT | O_APPEND);
  is_regular_ = std::filesystem::is_regular_file(path_);
  if (is_regular_) {
    const bool is_locked = flock(file->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    // Another run's merge may have replaced the file between the open and the lock.
    struct stat status = {};
    const bool is_replaced = fstat(file->descriptor(), &status) == 0 && status.st_nlink == 0;
    if (is_locked || is_replaced) fail("another batch is writing {}", path_.string());
  }
  file_ = std::move(file);
}

void BatchOutput::clear() {
  if (is_regular_) file_->truncate(0);
}

std::vector<size_t> BatchOutput::resume(const BatchIdentity& batch) {
  std::vector<size_t> lines;
  if (is_regular_) {
    const MappedFile mapped(path_);
    // A crash can leave zeros where the last blocks were to go.
    const std::string_view text = mapped.text().substr(0, mapped.text().find_last_not_of('\0') + 1);
    size_t start = 0;
    for (size_t& line = earlier_records_; start < text.size(); ++line) {
      const size_t end = std::min(text.find('\n', start), text.size());
      const std::string_view record = text.substr(start, end - start);
      const std::string opening = line < batch.ids.size() ? record_opening(batch.ids[line]) : "";
      const bool is_torn = end == text.size();
      if (opening.empty() || !(record.starts_with(opening) || (is_torn && opening.starts_with(record)))) {
        fail("line {} of {} {}. The file is left as it is; choose another, or pass --overwrite", line + 1,
             path_.string(), why_foreign(text.substr(start), batch));
      }
      if (is_torn) break;
      if (!is_good(record.substr(opening.size()), batch.context)) lines.push_back(line);
      start = end + 1;
    }
    if (start < mapped.size()) file_->truncate(start);
  }
  for (size_t line = earlier_records_; line < batch.ids.size(); ++line) lines.push_back(line);
  next_merge_ = Clock::now() + kLeastMergeInterval;
  return lines;
}

void BatchOutput::write(size_t line, std::string record) {
  if (line < earlier_records_) {
    replacements_.emplace(line, std::move(record));
    if (Clock::now() >= next_merge_) merge_replacements();
  } else if (file_) {
    merge_replacements();
    file_->write(record);
  } else {
    write_stdout(record);
  }
}

// The copy takes the file's name only once it is whole, so an interruption costs no earlier record.
void BatchOutput::merge_replacements() {
  if (replacements_.empty()) return;
  const Clock::time_point start = Clock::now();
  const MappedFile earlier(path_);
  AtomicFileWriter merged(std::filesystem::canonical(path_));
  std::string_view rest = earlier.text();
  for (size_t line = 0; line < earlier_records_; ++line) {
    const std::string_view record = rest.substr(0, rest.find('\n') + 1);
    const auto replacement = replacements_.find(line);
    merged.write(replacement == replacements_.end() ? record : replacement->second);
    rest.remove_prefix(record.size());
  }
  merged.commit();
  open();
  replacements_.clear();
  next_merge_ = Clock::now() + std::max<Clock::duration>(kLeastMergeInterval, kWorkPerMerge * (Clock::now() - start));
}

void BatchOutput::finish() {
  merge_replacements();
  if (is_regular_) file_->sync();
}

}  // namespace lockstep
