#pragma once

#include <cstdint>

namespace lockstep {

struct EngineStatistics {
  // The present.
  int waiting_requests = 0;
  int running_sequences = 0;
  int total_pages = 0;
  int used_pages = 0;    // held by running sequences
  int cached_pages = 0;  // held by the prefix cache alone, and given up on demand
  int total_slots = 0;
  int used_slots = 0;
  int cached_slots = 0;
  int cached_host_pages = 0;
  int cached_host_slots = 0;
  int64_t disk_cache_bytes = 0;

  // Totals since the engine started.
  int64_t finished_requests = 0;
  int64_t steps = 0;
  int64_t overlapped_steps = 0;     // launched before the step in front was collected
  int64_t steps_sampled_apart = 0;  // steps whose outputs were built and launched after their layers
  int64_t late_masks = 0;           // each made its sequence sit out one step or more
  int64_t mixed_steps = 0;          // holding both prefill and decode rows
  int64_t computed_tokens = 0;      // rows of all steps, drafts and recomputation included
  int64_t prompt_tokens = 0;
  int64_t cached_prompt_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_draft_tokens = 0;
  int64_t adapter_loads = 0;  // into a slot
  int64_t preemptions = 0;
  int64_t encoded_pictures = 0;   // by the vision tower; an image may be cut into several
  int64_t host_tier_loads = 0;    // pages and checkpoints copied back from host memory
  int64_t disk_cache_tokens = 0;  // that prompts took from the cache folder
  int most_adapters_running = 0;
  int most_sequences_in_step = 0;
  int most_rows_in_step = 0;
  int longest_draft = 0;
};

}  // namespace lockstep
