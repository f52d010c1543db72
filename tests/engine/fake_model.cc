#include "engine/fake_model.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <set>
#include <utility>

#include "base/error.h"
#include "model/adapters/adapter.h"

namespace lockstep {
namespace {

constexpr double kOutputsShare = 0.25;  // of a step's fixed time, for the LM head and sampling

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ (value + 0x9E3779B97F4A7C15U)) * 0xBF58476D1CE4E5B9U;
  return hash ^ (hash >> 29U);
}

double uniform(uint64_t hash, int draw) { return static_cast<double>(mix(mix(hash, draw), 1) >> 40U) * 0x1p-24; }

RopePosition rope_of(const Step& step, int row, int position) {
  return step.rope_positions.empty() ? RopePosition{position, position, position} : step.rope_positions[row];
}

void require(bool holds, const char* rule) {
  if (!holds) fail("the fake model refuses a step: {}", rule);
}

}  // namespace

std::shared_ptr<const Adapter> fake_adapter(int number) {
  if (number == 0) return nullptr;
  return std::make_shared<Adapter>(std::map<TensorKey, Adapter::Update>{{{"fake"}, {1, static_cast<float>(number)}}});
}

FakeModel::FakeModel(const FakeOptions& options)
    : options_(options),
      pages_(facts().has_pages ? facts().capacity.pages + facts().capacity.host_pages : 0),
      slots_(facts().has_slots ? facts().capacity.slots + facts().capacity.host_slots : 0),
      held_rows_(facts().max_sequences),
      counts_(facts().max_sequences) {
  options_.facts.cache_layout = "fake";
  options_.facts.page_bytes = facts().has_pages ? kPageTokens * sizeof(Row) : 0;
  options_.facts.slot_bytes = facts().has_slots ? (kMaxTentative + 1) * sizeof(Row) : 0;
}

void FakeModel::read_cache(CacheUnit unit, int index, std::span<uint8_t> to) {
  Slot rows = unit == CacheUnit::kSlot ? slots_.at(index) : Slot(pages_.at(index).begin(), pages_.at(index).end());
  rows.resize(to.size() / sizeof(Row));
  std::memcpy(to.data(), rows.data(), to.size());
}

void FakeModel::write_cache(CacheUnit unit, int index, std::span<const uint8_t> from) {
  Slot rows(from.size() / sizeof(Row));
  std::memcpy(rows.data(), from.data(), from.size());
  if (unit == CacheUnit::kPage) {
    std::ranges::copy(rows, pages_.at(index).begin());
    return;
  }
  std::erase_if(rows, [](const Row& row) { return row.position < 0; });
  slots_.at(index) = rows;
}

void FakeModel::load_adapter(int slot, const Adapter& adapter) {
  require(outstanding_.empty(), "an adapter is loaded between steps");
  require(slot >= 1 && slot <= facts().adapters, "an adapter goes into a slot");
  adapters_[slot] = static_cast<int>(adapter.updates.begin()->second.scale);
}

FakeModel::Row FakeModel::follow(const Row& previous, TokenId token, uint64_t extras) {
  return {token, previous.position + 1, mix(previous.hash, token + extras), extras};
}

FakeModel::Row FakeModel::compute(const Row& previous, TokenId token, const RopePosition& rope, int adapter,
                                  std::span<const float> embedding) const {
  const int position = previous.position + 1;
  uint64_t extras = 0;
  for (const int value :
       {rope[0] - position, rope[1] - position, rope[2] - position, adapters_.at(adapter), options_.weights}) {
    extras = (extras + value) * 1'000'003;
  }
  for (const float value : embedding) extras = mix(extras, std::bit_cast<uint32_t>(value));
  Row row = follow(previous, token, extras);
  row.rope = rope;
  row.embedded = !embedding.empty();
  return row;
}

std::span<const float> FakeModel::embedding_of(const Step& step, int row) const {
  const auto found = std::ranges::lower_bound(step.embedded_rows, row);
  if (found == step.embedded_rows.end() || *found != row) return {};
  return std::span(step.embeddings).subspan((found - step.embedded_rows.begin()) * facts().hidden, facts().hidden);
}

std::vector<float> FakeModel::logits_of(const Row& row) const {
  std::vector<float> logits(facts().vocabulary);
  for (int token = 0; token < length(logits); ++token) logits[token] = static_cast<float>(4 * uniform(row.hash, token));
  if (uniform(row.hash, -1) < options_.predictability) logits[(row.token + 1) % length(logits)] += 8;
  return logits;
}

std::vector<float> FakeModel::logits_after(TokenSpan tokens) const {
  Row row;
  for (const TokenId token : tokens) row = follow(row, token);
  return logits_of(row);
}

void FakeModel::check_layout(const Step& step) const {
  require(!step.tokens.empty() && length(step.tokens) <= facts().max_step_rows, "a step's rows must fit");
  require(length(step.sequences) <= facts().max_sequences, "a step's sequences must fit");
  require(step.rope_positions.empty() || step.rope_positions.size() == step.tokens.size(), "all rows have positions");
  require(std::ranges::is_sorted(step.embedded_rows), "embedded rows ascend");
  require(step.embeddings.size() == step.embedded_rows.size() * facts().hidden, "each of them has an embedding");
  int64_t two_way_rows = 0;
  for (const TwoWayRows& run : step.two_way) {
    require(embedding_of(step, run.first_row + run.rows - 1)[FakeEncoder::kLast] == 1,
            "no step ends in a two-way span");
    two_way_rows += run.rows;
  }
  const auto is_two_way = [&](int row) { return embedding_of(step, row)[FakeEncoder::kTwoWay] == 1; };
  require(std::ranges::count_if(step.embedded_rows, is_two_way) == two_way_rows, "two-way rows are listed");
  std::set<int> slots;
  int next_row = 0;
  for (const StepSequence& sequence : step.sequences) {
    require(sequence.rows > 0 && sequence.first_row == next_row, "sequences follow one another");
    require(sequence.position + sequence.rows <= facts().context, "a sequence stays within the context");
    require(sequence.tentative < sequence.rows && sequence.tentative <= kMaxTentative, "few rows are tentative");
    require(!facts().has_slots || slots.insert(sequence.state_slot).second, "a slot serves one sequence");
    require(!facts().has_slots || sequence.state_slot < facts().capacity.slots, "a slot in use is on the device");
    require(adapters_.contains(sequence.adapter), "an adapter is loaded");
    next_row += sequence.rows;
  }
  require(next_row == length(step.tokens), "every row belongs to a sequence");
}

FakeModel::Row& FakeModel::cell(const Step& step, const StepSequence& sequence, int position) {
  const int page = step.pages.at(sequence.first_page + position / kPageTokens);
  require(page < facts().capacity.pages, "a page in use is on the device");
  return pages_.at(page)[position % kPageTokens];
}

// The row before the sequence's first, on which its pages and its slot must agree.
FakeModel::Row FakeModel::resume(const Step& step, const StepSequence& sequence) {
  Row last;
  for (int position = 0; facts().has_pages && position < sequence.position; ++position) {
    const Row& stored = cell(step, sequence, position);
    last = follow(last, stored.token, stored.extras);
    require(stored.hash == last.hash, "pages hold one text");
  }
  if (!facts().has_slots || sequence.position == 0) return last;
  const Slot& slot = slots_.at(sequence.state_slot);
  require(sequence.kept >= 0 && sequence.kept < length(slot), "only tentative rows can be kept");
  const Row& state = slot[sequence.kept];
  require(state.position + 1 == sequence.position, "a slot goes on where it stopped");
  require(!facts().has_pages || state.hash == last.hash, "a slot and its pages hold the same text");
  return state;
}

TokenId FakeModel::token_of(const Step& step, int row) const {
  const TokenId token = step.tokens[row];
  return token >= 0 ? token : latest_samples_.at(-1 - token).drawn.token;
}

void FakeModel::launch(Program program, const Step& step) {
  require(outstanding_.size() < 2, "at most two launches are outstanding");
  require(step.holds.empty() || program == Program::kTrunkOutputs, "only outputs by themselves hold rows");
  if (is_draft(program)) {
    run_draft(program, step);
  } else if (program == Program::kTrunkOutputs) {
    run_outputs(step);
  } else {
    require(program == Program::kTrunk || step.outputs.empty(), "layers by themselves have no outputs");
    run_layers(step);
    const double share = program == Program::kTrunk ? 1 : 1 - kOutputsShare;
    conclude(step, trunk_rows_, false, options_.step_seconds * share + options_.row_seconds * length(step.tokens));
  }
  latest_program_ = program;
  latest_step_ = step;
}

void FakeModel::count_tokens(const Step& step) {
  std::vector<TokenId> tokens = step.counted_tokens;
  for (TokenId& token : tokens) token = token >= 0 ? token : latest_samples_.at(-1 - token).drawn.token;
  std::set<int> places;
  for (const CountUpdate& update : step.count_updates) {
    require(places.insert(update.place).second, "a place is counted once");
    counts_.at(update.place).resize(facts().vocabulary);
    update_counts(update, tokens, counts_[update.place]);
  }
}

void FakeModel::run_outputs(const Step& step) {
  require(step.tokens.empty() && step.hidden_rows.empty() && step.count_updates.empty(), "outputs come by themselves");
  require(!step.outputs.empty() || !step.holds.empty(), "a step has something to do");
  const bool reads_layers =
      !step.holds.empty() || std::ranges::any_of(step.outputs, [](const StepOutput& one) { return one.row >= 0; });
  require(!reads_layers || latest_program_ == Program::kTrunkLayers, "they follow the layers whose rows they name");
  for (const RowHold& hold : step.holds) held_rows_.at(hold.place) = trunk_rows_.at(hold.row);
  conclude(step, trunk_rows_, false, step.outputs.empty() ? 0 : options_.step_seconds * kOutputsShare);
}

void FakeModel::run_layers(const Step& step) {
  if (std::exchange(failing_, false)) fail("the step failed");
  check_layout(step);
  count_tokens(step);
  trunk_rows_.clear();
  for (const StepSequence& sequence : step.sequences) {
    Row row = resume(step, sequence);
    for (int index = 0; index < sequence.rows; ++index) {
      const int at = sequence.first_row + index;
      row = compute(row, token_of(step, at), rope_of(step, at, row.position + 1), sequence.adapter,
                    embedding_of(step, at));
      rope_positions_[row.position] = row.rope;
      trunk_rows_.push_back(row);
      if (facts().has_pages) cell(step, sequence, row.position) = row;
    }
    if (facts().has_slots) {
      slots_.at(sequence.state_slot).assign(trunk_rows_.end() - sequence.tentative - 1, trunk_rows_.end());
    }
  }
}

void FakeModel::run_draft(Program program, const Step& step) {
  require(facts().has_draft_head, "only a draft head drafts");
  check_layout(step);
  std::vector<Row> rows;
  for (const StepSequence& sequence : step.sequences) {
    for (int index = 0; index < sequence.rows; ++index) {
      const int row = sequence.first_row + index;
      const Row& hidden = (program == Program::kFirstDraft ? trunk_rows_ : draft_rows_).at(step.source_rows.at(row));
      require(hidden.position == sequence.position + index, "a draft row continues the row at its position");
      if (facts().has_pages) cell(step, sequence, hidden.position);
      // A deeper row has only this model's guess to go by, which is wrong after an embedded span.
      const bool guessed = program == Program::kDeeperDraft && hidden.embedded;
      require(guessed || rope_of(step, row, hidden.position) == hidden.rope, "a draft row has the trunk's positions");
      const int next = hidden.rope[0] + 1;
      rows.push_back(compute(hidden, token_of(step, row), {next, next, next}, sequence.adapter));
      rows.back().embedded = hidden.embedded;
    }
  }
  draft_rows_ = rows;
  for (Row& row : rows) {
    if (uniform(row.hash, -2) >= options_.head_accuracy) row = follow(row, static_cast<TokenId>(row.hash % 1000));
  }
  conclude(step, rows, true, options_.head_seconds + options_.row_seconds / 16 * length(step.tokens));
}

void FakeModel::conclude(const Step& step, const std::vector<Row>& rows, bool head, double seconds) {
  StepResult result;
  for (const StepOutput& output : step.outputs) {
    check_output(output, step, facts().vocabulary);
    const Row& row = output.row < 0 ? held_rows_.at(held_row(output.row)) : rows.at(output.row);
    require(head || row.position + 1 == output.position, "an output follows its row");
    const std::vector<float> logits = logits_of(row);
    result.samples.push_back(
        sampler_.sample(output, step, logits, output.counts < 0 ? std::span<float>() : counts_.at(output.counts)));
    if (options_.gives_nan && options_.gives_nan(row.position, row.token, head)) {
      result.samples.back() = {.drawn = {0, std::numeric_limits<float>::quiet_NaN()}};
    }
    if (step.keep_logits) result.logits.insert(result.logits.end(), logits.begin(), logits.end());
  }
  for (const int index : step.hidden_rows) {
    const Row& row = rows.at(index);
    const bool nan = options_.gives_nan && options_.gives_nan(row.position, row.token, head);
    for (int channel = 0; channel < facts().hidden; ++channel) {
      result.hidden.push_back(nan ? std::numeric_limits<float>::quiet_NaN()
                                  : static_cast<float>(uniform(row.hash, -3 - channel)));
    }
  }
  require(!head || step.routed_experts == 0, "a draft head keeps no routed experts");
  for (int row = 0; row < length(step.tokens); ++row) {
    for (int column = 0; column < step.routed_experts; ++column) {
      result.routed_experts.push_back(mix(rows.at(row).hash, column) % facts().routing.experts);
    }
  }
  latest_samples_ = result.samples;
  busy_until_ = std::max(busy_until_, now_) + seconds;
  outstanding_.emplace_back(busy_until_, std::move(result));
}

StepResult FakeModel::collect() {
  require(!outstanding_.empty(), "only a launched step is collected");
  auto [ends_at, result] = std::move(outstanding_.front());
  outstanding_.pop_front();
  now_ = std::max(now_, ends_at) + options_.host_seconds;
  return std::move(result);
}

}  // namespace lockstep
