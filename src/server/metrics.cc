#include "server/metrics.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {
namespace {

void describe(std::string& out, std::string_view name, std::string_view type, std::string_view help) {
  out += fmt::format("# HELP lockstep_{0} {1}\n# TYPE lockstep_{0} {2}\n", name, help, type);
}

void write_value(std::string& out, std::string_view name, std::string_view help, int64_t value) {
  describe(out, name, name.ends_with("_total") ? "counter" : "gauge", help);
  out += fmt::format("lockstep_{} {}\n", name, value);
}

void write_engine(std::string& out, const EngineStatistics& engine) {
  write_value(out, "waiting_requests", "Requests in the queue.", engine.waiting_requests);
  write_value(out, "running_sequences", "Sequences being computed.", engine.running_sequences);
  write_value(out, "cache_pages", "KV pages in the pool.", engine.total_pages);
  write_value(out, "cache_pages_used", "KV pages held by running sequences.", engine.used_pages);
  write_value(out, "cache_pages_cached", "KV pages held by the prefix cache alone.", engine.cached_pages);
  write_value(out, "state_slots", "Recurrent-state slots in the pool.", engine.total_slots);
  write_value(out, "state_slots_used", "Slots held by running sequences.", engine.used_slots);
  write_value(out, "state_slots_cached", "Slots held by the prefix cache.", engine.cached_slots);
  write_value(out, "steps_total", "Steps through the model.", engine.steps);
  write_value(out, "prompt_tokens_total", "Prompt tokens, cached or not.", engine.prompt_tokens);
  write_value(out, "cached_prompt_tokens_total", "Prompt tokens read from the cache.", engine.cached_prompt_tokens);
  write_value(out, "disk_cache_tokens_total", "Those of them that came from disk.", engine.disk_cache_tokens);
  write_value(out, "disk_cache_bytes", "The size of the cache folder.", engine.disk_cache_bytes);
  write_value(out, "generated_tokens_total", "Tokens generated.", engine.generated_tokens);
  write_value(out, "draft_tokens_total", "Tokens proposed by speculation.", engine.drafted_tokens);
  write_value(out, "accepted_draft_tokens_total", "Proposed tokens that were kept.", engine.accepted_draft_tokens);
  write_value(out, "late_masks_total", "Masks for which a reply sat out a step.", engine.late_masks);
  write_value(out, "preemptions_total", "Sequences set aside for lack of memory.", engine.preemptions);
}

}  // namespace

void Histogram::observe(double seconds, int64_t times) {
  const auto bucket = std::lower_bound(kBounds.begin(), kBounds.end(), seconds) - kBounds.begin();
  counts_[bucket].fetch_add(times, std::memory_order_relaxed);
  sum_.fetch_add(seconds * static_cast<double>(times), std::memory_order_relaxed);
}

void Histogram::write(std::string& out, std::string_view name, std::string_view help) const {
  describe(out, name, "histogram", help);
  int64_t count = 0;
  for (size_t bucket = 0; bucket < counts_.size(); ++bucket) {
    count += counts_[bucket];
    const std::string bound = bucket < kBounds.size() ? fmt::format("{}", kBounds[bucket]) : "+Inf";
    out += fmt::format("lockstep_{}_bucket{{le=\"{}\"}} {}\n", name, bound, count);
  }
  out += fmt::format("lockstep_{0}_sum {1}\nlockstep_{0}_count {2}\n", name, sum_.load(), count);
}

void Metrics::count_request(std::string_view route, int status) {
  const std::lock_guard lock(mutex_);
  ++requests_[{std::string(route), status}];
}

std::string Metrics::render(const Gauges& gauges) const {
  std::string out;
  write_value(out, "ready", "1 while requests are being served.", gauges.ready ? 1 : 0);
  write_value(out, "connections", "Open HTTP connections.", gauges.connections);
  write_engine(out, gauges.engine);
  first_token.write(out, "time_to_first_token_seconds", "From a request's arrival to a choice's first token.");
  per_token.write(out, "time_per_token_seconds", "Between a choice's later tokens.");
  request_duration.write(out, "request_duration_seconds", "From arrival to the last token of a completed reply.");
  describe(out, "requests_total", "counter", "Requests by route and status; 499 means that the client left.");
  const std::lock_guard lock(mutex_);
  for (const auto& [labels, count] : requests_) {
    out +=
        fmt::format("lockstep_requests_total{{route=\"{}\",status=\"{}\"}} {}\n", labels.first, labels.second, count);
  }
  return out;
}

}  // namespace lockstep
