#include "backend/cuda/runtime/step_descriptor.h"

#include <algorithm>
#include <bit>

#include "backend/common/adapters.h"
#include "backend/cuda/lora/plan.h"
#include "backend/cuda/runtime/row_places.h"
#include "backend/cuda/sampling/arguments.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kLeastWords = 2048;
constexpr int kEditWords = sizeof(LogitEdit) / 4;
constexpr int kUpdateWords = sizeof(CountUpdate) / 4;

int limit_of(std::span<const int32_t> numbers) {
  uint32_t limit = 0;
  for (const int32_t number : numbers) limit = std::max<uint32_t>(limit, number < 0 ? INT32_MAX : number + 1U);
  return static_cast<int>(std::min<uint32_t>(limit, INT32_MAX));
}

void survey(const Step& step, StepDescriptor& descriptor) {
  for (const StepSequence& sequence : step.sequences) {
    const int pages = ceil_div(sequence.position + sequence.rows, kPageTokens);
    descriptor.has_pages &= sequence.first_page >= 0 && sequence.first_page + pages <= std::ssize(step.pages);
    descriptor.slot_limit = std::max(descriptor.slot_limit, limit_of({&sequence.state_slot, 1}));
  }
  for (const TokenId token : step.tokens) {
    int& limit = token < 0 ? descriptor.drawn_limit : descriptor.token_limit;
    limit = std::max(limit, token < 0 ? -token : limit_of({&token, 1}));
  }
  for (const TokenId token : step.counted_tokens) descriptor.drawn_limit = std::max(descriptor.drawn_limit, -token);
  descriptor.page_limit = limit_of(step.pages);
  descriptor.source_row_limit = limit_of(step.source_rows);
  descriptor.highest_adapter = highest_adapter(step);
}

std::vector<StepOutput> outputs_in_pool(const Step& step) {
  const auto first_edit = static_cast<int>(step.pages.size());
  std::vector<StepOutput> outputs = step.outputs;
  for (StepOutput& output : outputs) output.first_edit = first_edit + output.first_edit * kEditWords;
  return outputs;
}

std::vector<CountLists> count_lists_in_pool(const Step& step) {
  if (step.count_updates.empty()) return {};
  const auto first_update = static_cast<int>(step.pages.size() + step.edits.size() * kEditWords);
  const auto updates = static_cast<int>(step.count_updates.size());
  return {{first_update, updates, first_update + updates * kUpdateWords}};
}

}  // namespace

std::vector<int> StepDescriptor::layout() const {
  std::vector<int> layout = {static_cast<int>(words.size()),
                             tokens.count,
                             rope_positions.count,
                             source_rows.count,
                             embedded_rows.count,
                             hidden_rows.count,
                             outputs.count,
                             holds.count,
                             count_lists.count,
                             lora_tiles.count,
                             delta_runs.count,
                             delta_records.count,
                             row_places.count};
  for (const auto& [geometry, sections] : attention) sections.add_layout(layout);
  for (const auto& [geometry, sections] : latent) sections.add_layout(layout);
  return layout;
}

StepDescriptor make_step_descriptor(const Step& step, const Geometries& geometries, const GpuFeatures& features) {
  StepDescriptor descriptor;
  survey(step, descriptor);
  std::vector<int32_t>& words = descriptor.words;
  descriptor.tokens = append(words, step.tokens);
  descriptor.rope_positions = append(words, step.rope_positions);
  descriptor.source_rows = append(words, step.source_rows);
  descriptor.embedded_rows = append(words, step.embedded_rows);
  descriptor.hidden_rows = append(words, step.hidden_rows);
  descriptor.outputs = append(words, outputs_in_pool(step));
  descriptor.holds = append(words, step.holds);
  descriptor.count_lists = append(words, count_lists_in_pool(step));
  descriptor.lora_tiles = append(words, plan_lora_tiles(step));
  const DeltaWork delta = plan_delta(step);
  descriptor.delta_runs = append(words, delta.runs);
  for (const DeltaRun& run : delta.runs) descriptor.decode_delta_runs += run.first_record < 0 ? 1 : 0;
  descriptor.delta_records = append(words, delta.records);
  if (geometries.places_rows) descriptor.row_places = append(words, place_rows(step));
  for (const auto& one : geometries.attention) {
    if (descriptor.has_pages || one.window > 0)
      descriptor.attention[one] = append_attention(words, step, one, features);
  }
  if (descriptor.has_pages) {
    for (const auto& one : geometries.latent) descriptor.latent[one] = append_latent(words, step, one, features);
  }
  descriptor.pool = append(words, step.pages);
  append(words, step.edits, 1);
  append(words, step.count_updates, 1);
  append(words, step.counted_tokens, 1);
  words.resize(std::bit_ceil(std::max(words.size(), kLeastWords)));
  return descriptor;
}

}  // namespace lockstep::cuda
