#include "check/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "cli/command.h"
#include "cli/shared_flags.h"

namespace lockstep {
namespace {

const std::map<std::string, CheckSize> kSizes = {
    {"auto", CheckSize::kAuto}, {"quick", CheckSize::kQuick}, {"small", CheckSize::kSmall}, {"full", CheckSize::kFull}};

std::string verdict(const CaseResult& result) {
  if (!result.failures.empty()) return "FAIL";
  return result.skipped.empty() ? "ok" : "skipped";
}

std::string result_text(const CaseResult& result) {
  if (verdict(result) == "skipped") return fmt::format("skipped: {}\n", result.skipped);
  const std::string error =
      result.limit > 0 ? fmt::format("L2 {:.1e} of {:.1e}", result.relative_l2, result.limit) : "";
  std::string text = fmt::format("{:4} {:21} {}/{} rows differ  {:.2f} s\n", verdict(result), error,
                                 result.differing_rows, result.compared_rows, result.seconds);
  for (const std::string& failure : result.failures) text += fmt::format("    {}\n", failure);
  return text;
}

std::string result_json(const CaseResult& result) {
  Json line = Json::object();
  line["case"] = result.name;
  line["passed"] = result.failures.empty();
  if (!result.skipped.empty()) line["skipped"] = result.skipped;
  line["relative_l2"] = result.relative_l2;
  line["limit"] = result.limit;
  line["compared_rows"] = result.compared_rows;
  line["differing_rows"] = result.differing_rows;
  line["failures"] = result.failures;
  line["seconds"] = result.seconds;
  return dump_json(line) + "\n";
}

class CheckCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.option("--only", options_.filter.only, "Run the cases whose name contains this; may be repeated");
    flags.option("--skip", options_.filter.skip, "Leave out the cases whose name contains this; may be repeated");
    flags.option("--size", size_, "quick suits a sanitizer; full, the GPU's default, adds a 9B model's shapes")
        .one_of({"auto", "quick", "small", "full"});
    flags.option("--shards", options_.shards, "Divide the cases among this many processes").range(1);
    flags.option("--shard", options_.shard, "Which of them this one is").range(1);
    flags.option("--seed", options_.seed, "Choose other random inputs");
    add_json_flag(flags, json_);
    add_option_flags(flags, device_, {option_group::kDevice});
  }

  int run() override {
    if (!device_.backend.gpus.empty()) fail<UsageError>("check takes one GPU at a time; name it as cuda:N");
    if (options_.shard > options_.shards) fail<UsageError>("--shard must be at most --shards, {}", options_.shards);
    options_.backend = device_.backend;
    options_.backend.activation_bits = 16;  // there is no checkpoint to follow, and each case names its own
    options_.size = kSizes.at(size_);
    const std::vector<CaseResult> results = run_checks(options_, observer());
    const auto count = [&](std::string_view wanted) {
      return std::count_if(results.begin(), results.end(), [&](const auto& one) { return verdict(one) == wanted; });
    };
    if (!json_)
      write_stdout(fmt::format("{} passed, {} failed, {} skipped\n", count("ok"), count("FAIL"), count("skipped")));
    return count("FAIL") == 0 ? 0 : 1;
  }

 private:
  // A case's name is printed before it runs, so that a hang or a crash shows where it happened.
  CheckObserver observer() const {
    if (json_) return {.on_result = [](const CaseResult& result) { write_stdout(result_json(result)); }};
    return {[](const BackendInfo& info) { write_stdout(fmt::format("{} back end, {}\n", info.name, info.hardware)); },
            [](const std::string& name) { write_stdout(fmt::format("{:54} ", name)); },
            [](const CaseResult& result) { write_stdout(result_text(result)); }};
  }

  CheckOptions options_;
  SessionOptions device_;
  std::string size_ = "auto";
  bool json_ = false;
};

const RegisterCommand<CheckCommand> kRegistration("check", "Check every kernel against its reference and its own bits",
                                                  {"lockstep check", "lockstep check --device cpu --only Q4_K",
                                                   "lockstep check --only attend --only delta_rule --json"});

}  // namespace
}  // namespace lockstep
