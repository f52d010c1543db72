#include "server/scripted_model.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

constexpr float kScriptedLogit = 100;
constexpr int kCheckpoints = 64;

uint64_t mix(uint64_t state, uint64_t value) {
  state = (state ^ (value + 1)) * 0x9E3779B97F4A7C15;
  return state ^ (state >> 29);
}

}  // namespace

ScriptedModel::ScriptedModel(Tokenizer tokenizer, std::filesystem::path folder, int context, int max_sequences)
    : tokenizer_(std::move(tokenizer)),
      folder_(std::move(folder)),
      facts_{.vocabulary = tokenizer_.size(),
             .has_pages = true,
             .has_slots = true,
             .capacity = {.pages = 4 * (context / kPageTokens + max_sequences), .slots = max_sequences + kCheckpoints},
             .context = context,
             .max_sequences = max_sequences,
             .max_step_rows = 512},
      cells_(static_cast<size_t>(facts_.capacity.pages) * kPageTokens) {}

ScriptedModel::Cell& ScriptedModel::cell(const Step& step, const StepSequence& sequence, int position) {
  return cells_.at(step.pages.at(sequence.first_page + position / kPageTokens) * kPageTokens + position % kPageTokens);
}

void ScriptedModel::read_rows(const Step& step, const StepSequence& sequence) {
  for (int row = 0; row < sequence.rows; ++row) {
    const TokenId token = step.tokens[sequence.first_row + row];
    if (tokenizer_.token_bytes(token) == "\a") std::this_thread::sleep_for(std::chrono::milliseconds(10));
    lost_ |= tokenizer_.token_bytes(token) == "\x18";
    if (lost_ || tokenizer_.token_bytes(token) == "\x15") fail("the scripted device failed");
    const int position = sequence.position + row;
    const uint64_t before = position == 0 ? 0 : cell(step, sequence, position - 1).history;
    cell(step, sequence, position) = {token, mix(before, token)};
  }
}

void ScriptedModel::count_tokens(const Step& step) {
  std::vector<TokenId> tokens = step.counted_tokens;
  for (TokenId& token : tokens) token = token < 0 ? latest_.at(-1 - token).drawn.token : token;
  for (const CountUpdate& update : step.count_updates) {
    counts_[update.place].resize(facts_.vocabulary);
    update_counts(update, tokens, counts_[update.place]);
  }
}

std::vector<ScriptedModel::Cell> ScriptedModel::text_of(int row) {
  if (row < 0) return held_.at(held_row(row));
  const StepSequence& sequence = *std::ranges::find_if(
      layers_.sequences, [&](const StepSequence& other) { return row < other.first_row + other.rows; });
  std::vector<Cell> text(sequence.position + row - sequence.first_row + 1);
  for (int position = 0; position < std::ssize(text); ++position) text[position] = cell(layers_, sequence, position);
  return text;
}

const ScriptedModel::Script* ScriptedModel::find_script(const std::vector<Cell>& text, const StepOutput& output) {
  if (const auto known = scripts_.find(output.seed); known != scripts_.end()) return &known->second;
  const auto file = [&](uint64_t number, const char* kind) { return folder_ / fmt::format("{}.{}", number, kind); };
  if (folder_.empty() || !(exists(file(output.seed, "reply")) || exists(file(0, "cue")))) return nullptr;
  std::string prompt;
  for (const Cell& one : text) prompt += tokenizer_.token_bytes(one.token);
  uint64_t chosen = output.seed;
  for (uint64_t cue = 0; exists(file(cue, "cue")); ++cue) {
    if (prompt.find(read_file(file(cue, "cue"))) != std::string::npos) chosen = cue;
  }
  write_file(file(chosen, "prompt"), prompt);
  const std::filesystem::path reply = file(chosen, "reply");
  return &(scripts_[output.seed] = {output.position, tokenizer_.encode(read_file(reply), {.add_special = false})});
}

std::vector<float> ScriptedModel::logits(const std::vector<Cell>& text, const StepOutput& output) {
  const uint64_t history = text.back().history;
  std::vector<float> logits(facts_.vocabulary);
  for (TokenId token = 0; token < facts_.vocabulary; ++token) {
    logits[token] = static_cast<float>(mix(mix(history, token), 0) >> 40) * 0x1p-22F;
    const std::string_view bytes = tokenizer_.token_bytes(token);
    if (bytes == "\a" || bytes == "\x15" || bytes == "\x18" || bytes == "\x1a") logits[token] = -kScriptedLogit;
  }
  if (const Script* script = output.forced < 0 ? find_script(text, output) : nullptr) {
    const size_t index = output.position - script->start;
    logits[index < script->tokens.size() ? script->tokens[index] : tokenizer_.info().eos.value_or(0)] = kScriptedLogit;
  }
  return logits;
}

void ScriptedModel::launch(Program program, const Step& step) {
  if (is_draft(program)) fail("there is no draft head");
  if (program != Program::kTrunkOutputs) {
    count_tokens(step);
    layers_ = step;
    for (TokenId& token : layers_.tokens) token = token < 0 ? latest_.at(-1 - token).drawn.token : token;
    for (const StepSequence& sequence : step.sequences) read_rows(layers_, sequence);
  }
  for (const RowHold& hold : step.holds) held_[hold.place] = text_of(hold.row);
  StepResult result;
  for (const StepOutput& output : step.outputs) {
    check_output(output, step, facts_.vocabulary);
    const std::vector<Cell> text = text_of(output.row);
    const std::span<float> counts = output.counts < 0 ? std::span<float>() : counts_.at(output.counts);
    result.samples.push_back(sampler_.sample(output, step, logits(text, output), counts));
    if (tokenizer_.token_bytes(text.back().token) == "\x1a") {
      result.samples.back().drawn.logprob = std::numeric_limits<float>::quiet_NaN();
    }
  }
  latest_ = result.samples;
  results_.push_back(std::move(result));
}

StepResult ScriptedModel::collect() {
  StepResult result = std::move(results_.front());
  results_.pop_front();
  return result;
}

void ScriptedModel::copy_page(int from, int to) {
  std::copy_n(cells_.begin() + ptrdiff_t{from} * kPageTokens, kPageTokens,
              cells_.begin() + ptrdiff_t{to} * kPageTokens);
}

}  // namespace lockstep
