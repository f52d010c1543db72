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

const ScriptedModel::Script* ScriptedModel::find_script(const Step& step, const StepSequence& sequence,
                                                        const StepOutput& output) {
  if (const auto known = scripts_.find(output.seed); known != scripts_.end()) return &known->second;
  const std::filesystem::path reply = folder_ / fmt::format("{}.reply", output.seed);
  if (folder_.empty() || !std::filesystem::exists(reply)) return nullptr;
  std::string prompt;
  for (int position = 0; position < output.position; ++position) {
    prompt += tokenizer_.token_bytes(cell(step, sequence, position).token);
  }
  write_file(folder_ / fmt::format("{}.prompt", output.seed), prompt);
  return &(scripts_[output.seed] = {output.position, tokenizer_.encode(read_file(reply), {.add_special = false})});
}

std::vector<float> ScriptedModel::logits(const Step& step, const StepOutput& output) {
  const StepSequence& sequence = *std::find_if(step.sequences.begin(), step.sequences.end(), [&](const auto& other) {
    return output.row < other.first_row + other.rows;
  });
  const uint64_t history = cell(step, sequence, sequence.position + output.row - sequence.first_row).history;
  std::vector<float> logits(facts_.vocabulary);
  for (TokenId token = 0; token < facts_.vocabulary; ++token) {
    logits[token] = static_cast<float>(mix(mix(history, token), 0) >> 40) * 0x1p-22F;
    const std::string_view bytes = tokenizer_.token_bytes(token);
    if (bytes == "\a" || bytes == "\x15" || bytes == "\x18" || bytes == "\x1a") logits[token] = -kScriptedLogit;
  }
  if (const Script* script = output.forced < 0 ? find_script(step, sequence, output) : nullptr) {
    const size_t index = output.position - script->start;
    logits[index < script->tokens.size() ? script->tokens[index] : tokenizer_.info().eos.value_or(0)] = kScriptedLogit;
  }
  return logits;
}

void ScriptedModel::launch(Program program, const Step& step) {
  if (is_draft(program)) fail("there is no draft head");
  if (program != Program::kTrunkOutputs) {
    layers_ = step;
    for (TokenId& token : layers_.tokens) token = token < 0 ? latest_.at(-1 - token).drawn.token : token;
    for (const StepSequence& sequence : step.sequences) read_rows(layers_, sequence);
  }
  StepResult result;
  for (const StepOutput& output : step.outputs) {
    check_output(output, step, facts_.vocabulary);
    result.samples.push_back(sampler_.sample(output, step, logits(layers_, output)));
    if (tokenizer_.token_bytes(layers_.tokens.at(output.row)) == "\x1a") {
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
