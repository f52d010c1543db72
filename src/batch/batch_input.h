#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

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

}  // namespace lockstep
