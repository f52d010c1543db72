#include "check/check.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "check/harness/tester.h"

namespace lockstep {
namespace check {
namespace {

struct Variant {
  std::string name;
  BackendOptions options;
};

// Settings that choose other schedules and must not change a bit.
std::vector<Variant> variants_of(const std::string& backend_name) {
  if (backend_name == "cuda") {
    return {{"20 SMs", {.device = Device::kCuda, .planned_sms = 20}},
            {"20 SMs, portable",
             {.device = Device::kCuda, .instruction_set = InstructionSet::kPortable, .planned_sms = 20}},
            {"114 SMs", {.device = Device::kCuda, .planned_sms = 114}}};
  }
  if (backend_name == "cpu") {
    return {{"1 thread, portable", {Device::kCpu, 1, InstructionSet::kPortable}}, {"3 threads", {Device::kCpu, 3}}};
  }
  return {{"1 thread", {Device::kReference, 1}}};
}

// Refusals come last: a back end that misses one may not survive it.
Cases all_cases(CheckSize size) {
  const bool is_full = size == CheckSize::kFull;
  Cases cases;
  add_weight_cases(cases);
  add_gemm_cases(cases, is_full);
  add_step_cases(cases);
  add_attention_cases(cases, is_full);
  add_shared_attention_cases(cases, is_full);
  add_embedding_cases(cases, is_full);
  add_delta_cases(cases, is_full);
  add_delta_scan_cases(cases, is_full);
  add_mla_cases(cases, is_full);
  add_indexer_cases(cases, is_full);
  add_residual_cases(cases, is_full);
  add_indexed_attention_cases(cases, is_full);
  add_stream_cases(cases, is_full);
  add_sampling_cases(cases, is_full);
  add_program_cases(cases);
  add_moe_cases(cases, is_full);
  add_vision_cases(cases, is_full);
  add_refusal_cases(cases);
  if (size == CheckSize::kQuick) {
    std::erase_if(cases, [](const Case& one) { return !one.is_quick; });
    for (Case& one : cases) one.across_variants = false;
  }
  return cases;
}

class Runner {
 public:
  Runner(const CheckOptions& options, const BackendMaker& make)
      : options_(options), make_(make), backend_(make(options.backend)), info_(backend_->info()) {}

  const BackendInfo& info() const { return info_; }
  CheckSize size() const {
    if (options_.size != CheckSize::kAuto) return options_.size;
    return info_.name == "cuda" ? CheckSize::kFull : CheckSize::kSmall;
  }

  CaseResult run(const Case& one) {
    const auto start = std::chrono::steady_clock::now();
    CaseResult result{.name = one.name};
    try {
      if (std::exchange(activation_bits_, one.activation_bits) != one.activation_bits) backend_.reset();
      if (backend_ == nullptr) backend_ = make_for(one, options_.backend);
      std::vector<Table> outputs;
      Tester tester(*backend_, size(), seed_of(one), result, one.activation_bits);
      if (one.across_variants) tester.recording = &outputs;
      one.body(tester);
      if (one.across_variants && result.skipped.empty()) compare_variants(one, outputs, tester);
    } catch (const std::exception& error) {
      result.failures.push_back(std::string("error: ") + error.what());
      backend_.reset();  // It may have been left in the middle of a step.
    }
    result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return result;
  }

 private:
  std::unique_ptr<Backend> make_for(const Case& one, BackendOptions options) const {
    options.activation_bits = one.activation_bits;
    options.gpu = options_.backend.gpu;
    // With few bits the instruction set is part of the numerics.
    if (one.activation_bits < 16) options.instruction_set = options_.backend.instruction_set;
    return make_(options);
  }

  // From the name, so that a case meets the same numbers when it runs alone.
  uint64_t seed_of(const Case& one) const {
    uint64_t seed = options_.seed;
    for (const unsigned char letter : one.name) seed = seed * 131 + letter;
    return seed;
  }

  void compare_variants(const Case& one, const std::vector<Table>& expected, Tester& tester) const {
    for (const Variant& variant : variants_of(info_.name)) {
      const std::unique_ptr<Backend> backend = make_for(one, variant.options);
      CaseResult ignored;
      std::vector<Table> outputs;
      Tester other(*backend, size(), seed_of(one), ignored, one.activation_bits);
      other.recording = &outputs;
      one.body(other);
      BitComparison comparison;
      for (size_t i = 0; i < outputs.size(); ++i) {
        for (int row = 0; row < outputs[i].rows(); ++row)
          comparison.add(row, outputs[i].row(row), expected[i].row(row));
      }
      tester.expect("variants agree, " + variant.name, comparison);
    }
  }

  const CheckOptions& options_;
  const BackendMaker& make_;
  std::unique_ptr<Backend> backend_;
  BackendInfo info_;
  int activation_bits_ = 16;
};

}  // namespace
}  // namespace check

bool NameFilter::admits(const std::string& name) const {
  const auto matches = [&](const std::string& part) {
    return to_lower(name).find(to_lower(part)) != std::string::npos;
  };
  return (only.empty() || std::any_of(only.begin(), only.end(), matches)) &&
         std::none_of(skip.begin(), skip.end(), matches);
}

std::vector<CaseResult> run_checks(const CheckOptions& options, const CheckObserver& observer,
                                   const BackendMaker& make) {
  check::Runner runner(options, make);
  check::Cases cases = check::all_cases(runner.size());
  std::erase_if(cases, [&](const check::Case& one) {
    return !options.filter.admits(one.name) || (one.activation_bits < 16 && runner.info().name != "cuda");
  });
  if (cases.empty()) fail<UsageError>("no case matches; names look like 'project Q4_K 64x256' and 'attend'");
  observer.on_backend(runner.info());
  std::vector<CaseResult> results;
  for (size_t index = options.shard - 1; index < cases.size(); index += options.shards) {
    const check::Case& one = cases[index];
    observer.on_start(one.name);
    observer.on_result(results.emplace_back(runner.run(one)));
  }
  return results;
}

}  // namespace lockstep
