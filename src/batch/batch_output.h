#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace lockstep {

std::string record_name(uint64_t id);

// Every record starts with its id. Resuming reads only that, and whether one of the two markers below follows it.
std::string record_opening(uint64_t id);
// Marks a request that failed through no fault of its own, and that a later run tries again.
inline constexpr std::string_view kRetriedErrorOpening = R"(,"error":{"code":"server_error")";
// Precedes the context length that cut or refused a request. A run with a larger one repeats the request.
inline constexpr std::string_view kContextOpening = R"(,"limited_by_context":)";

// What a run's records must agree with.
struct BatchIdentity {
  std::vector<uint64_t> ids;  // one per line
  std::string fingerprint;
  int context = 0;
  std::vector<std::string> adapter_fingerprints;
};

// The results file, locked against other runs. "-" is standard output.
class BatchOutput {
 public:
  explicit BatchOutput(std::filesystem::path path);

  void clear();
  // Returns, in order, the lines for which earlier runs left no good record. A file that holds anything but records of
  // this batch is an Error and is left as it is.
  std::vector<size_t> resume(const BatchIdentity& batch);
  // To be called for each of those lines in turn.
  void write(size_t line, std::string record);
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  void open();
  void merge_replacements();

  std::filesystem::path path_;
  std::unique_ptr<File> file_;
  bool is_regular_ = false;
  size_t earlier_records_ = 0;
  std::map<size_t, std::string> replacements_;  // of earlier records, until they are merged in
  Clock::time_point next_merge_;
};

}  // namespace lockstep
