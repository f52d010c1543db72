#include "bench/report.h"

#include <nlohmann/json.hpp>

#include "model/cost.h"
#include "session/fingerprint.h"

namespace lockstep {

BenchReport::BenchReport(const LoadedModel& loaded, double load_seconds, double read_ceiling)
    : loaded_(loaded),
      load_seconds_(load_seconds),
      read_ceiling_(read_ceiling),
      json_(std::make_unique<Json>(Json{{"model", loaded.model.name},
                                        {"format", loaded.model.format},
                                        {"hardware", loaded.backend->info().hardware},
                                        {"fingerprint", fingerprint(loaded.hash, loaded.model)},
                                        {"load_s", load_seconds},
                                        {"read_ceiling_gb_s", read_ceiling / 1e9},
                                        {"prefill_tok_s", nullptr},
                                        {"decode_tok_s", nullptr},
                                        {"ceiling_share", nullptr}})) {}

BenchReport::~BenchReport() = default;

std::string BenchReport::heading() const {
  return fmt::format("{} ({}) on {}\nloaded in {:.2f} s; read ceiling {:.1f} GB/s\n", loaded_.model.name,
                     loaded_.model.format, loaded_.backend->info().hardware, load_seconds_, read_ceiling_ / 1e9);
}

std::string BenchReport::add(const PrefillResult& result) {
  const double rate = result.tokens / result.seconds;
  const double teraflops = rate * static_cast<double>(prefill_flops_per_token(loaded_.model)) / 1e12;
  if ((*json_)["prefill_tok_s"].is_null()) (*json_)["prefill_tok_s"] = rate;
  Json& row = (*json_)["prefill"].emplace_back(
      Json{{"tokens", result.tokens}, {"tok_s", rate}, {"seconds", result.seconds}, {"tflop_s", teraflops}});
  return fmt::format("prefill {:>12} tokens {:>10.1f} tok/s {:>9.2f} ms       {:.4g} TFLOP/s in GEMMs\n", result.tokens,
                     rate, result.seconds * 1e3, teraflops) +
         add_profile(result.profile, row);
}

std::string BenchReport::add(const DecodeResult& result) {
  const double step_seconds = result.sequences / result.tokens_per_second;
  const double share = static_cast<double>(result.step_bytes) / step_seconds / read_ceiling_;
  if ((*json_)["decode_tok_s"].is_null()) {
    (*json_)["decode_tok_s"] = result.tokens_per_second;
    (*json_)["ceiling_share"] = share;
  }
  Json& row = (*json_)["decode"].emplace_back(Json{{"sequences", result.sequences},
                                                   {"depth", result.depth},
                                                   {"tok_s", result.tokens_per_second},
                                                   {"step_s", step_seconds},
                                                   {"step_bytes", result.step_bytes},
                                                   {"ceiling_share", share}});
  std::string text =
      fmt::format("decode  {:>3} x {:>6} tokens {:>10.1f} tok/s {:>9.3f} ms/step  {:.1f}% of the ceiling\n",
                  result.sequences, result.depth, result.tokens_per_second, step_seconds * 1e3, 100 * share);
  if (const ExpertTraffic& fetched = result.fetched; fetched.uses > 0) {
    const double hits = 1 - static_cast<double>(fetched.misses) / static_cast<double>(fetched.uses);
    const double bytes = static_cast<double>(fetched.bytes) / result.fetch_steps;
    row["expert_cache"] = {{"hit_rate", hits}, {"step_bytes", bytes}};
    text += fmt::format("  {:.1f}% of experts were on the GPU; the others took {:.1f} MB a step, {:.1f} GB/s\n",
                        100 * hits, bytes / 1e6, bytes / step_seconds / 1e9);
  }
  if (const auto& with = result.speculated) {
    const double speed_up = with->tokens_per_second / result.tokens_per_second;
    row["speculation"] = {{"tok_s", with->tokens_per_second},
                          {"speed_up", speed_up},
                          {"drafted", with->drafted},
                          {"accepted", with->accepted}};
    text += fmt::format("  with speculation          {:>10.1f} tok/s {:>9.3f} x        {} of {} drafts accepted\n",
                        with->tokens_per_second, speed_up, with->accepted, with->drafted);
  }
  return text + add_profile(result.profile, row);
}

std::string BenchReport::add(const VerifyStepResult& result) {
  const double ratio = result.verify_seconds / result.plain_seconds;
  (*json_)["verify_step"].push_back({{"depth", result.depth},
                                     {"plain_s", result.plain_seconds},
                                     {"verify_s", result.verify_seconds},
                                     {"ratio", ratio}});
  return fmt::format("verify  {:>12} tokens {:>10.3f} x     {:>9.3f} ms for {} tokens, {:.3f} ms for 1\n", result.depth,
                     ratio, result.verify_seconds * 1e3, kVerifyStepTokens, result.plain_seconds * 1e3);
}

std::string BenchReport::add(const SecondTurnResult& result) {
  const double speed_up = result.cold_seconds / result.warm_seconds;
  (*json_)["second_turn"].push_back({{"tokens", result.tokens},
                                     {"cached_tokens", result.cached_tokens},
                                     {"cold_s", result.cold_seconds},
                                     {"warm_s", result.warm_seconds},
                                     {"speed_up", speed_up}});
  return fmt::format(
      "turn 2  {:>12} tokens {:>10.1f} x     {:>9.2f} ms to the first token, {:.1f} ms cold; {} cached\n",
      result.tokens, speed_up, result.warm_seconds * 1e3, result.cold_seconds * 1e3, result.cached_tokens);
}

std::string BenchReport::add_profile(const Profile& profile, Json& row) const {
  if (profile.steps == 0) return {};
  if (profile.operations.empty()) return "    this back end keeps no profile\n";
  double total = 0;
  for (const OperationTime& operation : profile.operations) total += operation.seconds;
  const double steps = profile.steps;
  std::string text = fmt::format("    {:<40} {:>6} {:>10} {:>6} {:>9} {:>9} {:>8} {:>8}\n", "operation, per step",
                                 "calls", "us", "share", "us/call", "floor us", "GB/s", "TFLOP/s");
  for (const OperationTime& operation : profile.operations) {
    const auto calls = static_cast<double>(operation.calls);
    const double seconds = std::max(operation.seconds, 1e-12);
    const double floor = operation.bytes / read_ceiling_;
    text += fmt::format("    {:<40} {:>6.4g} {:>10.1f} {:>5.1f}% {:>9.2f} {:>9.2f} {:>8.1f} {:>8.3g}\n", operation.name,
                        calls / steps, seconds / steps * 1e6, 100 * seconds / total, seconds / calls * 1e6,
                        floor / calls * 1e6, operation.bytes / seconds / 1e9, operation.flops / seconds / 1e12);
    row["profile"].push_back({{"operation", operation.name},
                              {"calls", calls / steps},
                              {"seconds", seconds / steps},
                              {"bytes", operation.bytes / steps},
                              {"flops", operation.flops / steps}});
  }
  return text + fmt::format("    {:<40} {:>6} {:>10.1f}\n", "all", "", total / steps * 1e6);
}

std::string BenchReport::json() const { return dump_json(*json_) + "\n"; }

}  // namespace lockstep
