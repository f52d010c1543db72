#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace lockstep {

// The lines of a JSONL file that are not blank.
class BatchInput {
 public:
  struct Line {
    int64_t number = 0;  // in the file, from 1
    std::string_view text;
  };

  explicit BatchInput(const std::filesystem::path& path);
  BatchInput(const BatchInput&) = delete;
  BatchInput& operator=(const BatchInput&) = delete;

  const std::vector<Line>& lines() const { return lines_; }
  // For each line, an id made from its place and text and from `setup`: all else that its result depends on.
  std::vector<uint64_t> record_ids(std::string_view setup) const;

 private:
  std::string text_;
  std::vector<Line> lines_;
};

std::string record_name(uint64_t id);
// Every record starts with this, which is all that resuming needs.
std::string record_opening(uint64_t id);
// Stands in the record of a request that failed through no fault of its own, and that a later run tries again.
inline constexpr std::string_view kRetriedErrorOpening = R"(,"error":{"code":"server_error")";

// The results file, locked against other runs. "-" is standard output.
class BatchOutput {
 public:
  explicit BatchOutput(std::filesystem::path path);

  // Keeps the leading records that an earlier run of the same batch completed, and returns their number. A file that
  // holds anything else is an Error and is left as it is.
  size_t resume(const std::vector<uint64_t>& ids);
  void clear();
  void append(std::string_view records);
  void finish();

 private:
  std::filesystem::path path_;
  std::optional<File> file_;
  bool is_regular_ = false;
};

}  // namespace lockstep
