#include "backend/cuda/runtime/step_descriptor.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kLeastWords = 2048;

int limit_of(std::span<const int32_t> numbers) {
  uint32_t limit = 0;
  for (const int32_t number : numbers) limit = std::max<uint32_t>(limit, number < 0 ? INT32_MAX : number + 1U);
  return static_cast<int>(std::min<uint32_t>(limit, INT32_MAX));
}

void survey(const Step& step, StepImage& image) {
  int next_row = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.first_row != next_row || sequence.rows < 1 || sequence.kept < 0 || sequence.kept > kMaxTentative ||
        sequence.position < sequence.kept || sequence.tentative < 0 ||
        sequence.tentative > std::min(sequence.rows - 1, kMaxTentative)) {
      fail("the sequence at row {} of a step is malformed", next_row);
    }
    next_row += sequence.rows;
    const int pages = ceil_div(sequence.position + sequence.rows, kPageTokens);
    image.has_pages &= sequence.first_page >= 0 && sequence.first_page + pages <= std::ssize(step.pages);
    image.slot_limit = std::max(image.slot_limit, limit_of({&sequence.state_slot, 1}));
  }
  if (!step.sequences.empty() && next_row != std::ssize(step.tokens)) {
    fail("a step's sequences cover {} of its {} tokens", next_row, step.tokens.size());
  }
  for (const TokenId token : step.tokens) {
    int& limit = token < 0 ? image.drawn_limit : image.token_limit;
    limit = std::max(limit, token < 0 ? -token : limit_of({&token, 1}));
  }
  image.page_limit = limit_of(step.pages);
  image.source_row_limit = limit_of(step.source_rows);
}

std::vector<StepOutput> outputs_in_pool(const Step& step) {
  constexpr int kEditWords = sizeof(LogitEdit) / 4;
  const auto first_edit = static_cast<int>(step.pages.size());
  const int first_mask = first_edit + static_cast<int>(step.edits.size()) * kEditWords;
  std::vector<StepOutput> outputs = step.outputs;
  for (StepOutput& output : outputs) {
    output.first_edit = first_edit + output.first_edit * kEditWords;
    if (output.first_mask_word >= 0) output.first_mask_word += first_mask;
  }
  return outputs;
}

}  // namespace

std::vector<int> StepImage::layout() const {
  std::vector<int> layout = {static_cast<int>(words.size()),
                             tokens.count,
                             source_rows.count,
                             outputs.count,
                             delta_runs.count,
                             delta_records.count};
  for (const auto& [geometry, sections] : attention) sections.add_layout(layout);
  for (const auto& [geometry, sections] : latent) sections.add_layout(layout);
  return layout;
}

StepImage make_step_image(const Step& step, const Geometries& geometries, const Machine& machine) {
  StepImage image;
  survey(step, image);
  std::vector<int32_t>& words = image.words;
  image.tokens = append(words, step.tokens);
  image.source_rows = append(words, step.source_rows);
  image.outputs = append(words, outputs_in_pool(step));
  const DeltaWork delta = plan_delta(step);
  image.delta_runs = append(words, delta.runs);
  for (const DeltaRun& run : delta.runs) image.short_delta_runs += run.first_record < 0 ? 1 : 0;
  image.delta_records = append(words, delta.records);
  for (const auto& one : geometries.attention) {
    if (image.has_pages || one.window > 0) image.attention[one] = append_attention(words, step, one, machine);
  }
  if (image.has_pages) {
    for (const auto& one : geometries.latent) image.latent[one] = append_latent(words, step, one, machine);
  }
  image.pool = append(words, step.pages);
  append(words, step.edits, 1);
  append(words, step.masks, 1);
  words.resize(std::bit_ceil(std::max(words.size(), kLeastWords)));
  return image;
}

}  // namespace lockstep::cuda
