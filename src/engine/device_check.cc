#include "engine/device_check.h"

namespace lockstep {
namespace {

constexpr int kAttempts = 3;

Step one_token_step() {
  return {.tokens = {0}, .sequences = {{.rows = 1}}, .pages = {0}, .outputs = {{.position = 1}}};
}

void exercise(Executor& executor) {
  const ExecutorFacts& facts = executor.facts();
  const CacheCapacity& capacity = facts.capacity;
  // The last number is in host memory, if there is any.
  const int last_page = facts.has_pages ? capacity.pages + capacity.host_pages - 1 : 0;
  const int last_slot = facts.has_slots ? capacity.slots + capacity.host_slots - 1 : 0;
  if (last_page > 0) executor.copy_page(0, last_page);
  if (last_slot > 0) executor.copy_slot(0, last_slot);

  run_one_token(executor);
  if (!facts.has_draft_head) return;
  Step step = one_token_step();
  step.source_rows = {0};
  executor.launch(Program::kFirstDraft, step);
  executor.collect();
}

}  // namespace

void run_one_token(Executor& executor) {
  executor.launch(Program::kTrunk, one_token_step());
  executor.collect();
}

bool device_works(Executor& executor) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    try {
      exercise(executor);
      return true;
    } catch (...) {
      continue;  // The step's own failure is the one to report.
    }
  }
  return false;
}

}  // namespace lockstep
