// A whole forward pass, launched plainly and then under one program id while everything in the steps changes.

#include <fmt/core.h>

#include <array>
#include <atomic>

#include "check/harness/layers.h"
#include "check/harness/tester.h"

namespace lockstep::check {
namespace {

constexpr int kHidden = 256;
constexpr int kVocabulary = 500;
constexpr int kSequences = 4;
constexpr int kPrefillRows = 512;
constexpr int kMostOutputs = 4;
constexpr AttentionShape kAttention{2, 1, 128, 64, false, true, 0.088F};
constexpr DeltaShape kDelta{1, 2, 128};

class TinyModel {
 public:
  TinyModel(Tester& tester, const WeightFormat& format)
      : backend_(tester.backend),
        norm_(tester.make_norm(kHidden)),
        attention_(backend_, tester.random, kAttention, true, 0),
        delta_(backend_, tester.random, kDelta, 0.1F, 0) {
    const auto matrix = [&](int rows, bool gated = false) {
      MatrixSource source{.gated = gated};
      for (int part = 0; part < (gated ? 2 : 1); ++part) {
        source.parts.push_back(weights_.emplace_back(format, rows, kHidden, tester.random).view);
      }
      return backend_.make_matrix(source);
    };
    table_ = matrix(kVocabulary);
    attention_in_ = matrix(kAttention.projected_width());
    delta_in_ = matrix(kDelta.projected_width());
    feed_forward_in_ = matrix(kHidden, true);
    out_ = matrix(kHidden);
  }

  void forward(Operations& ops, Cache& cache, int outputs) {
    ops.embed(*table_, *stream_);
    ops.normalize(*stream_, norm_.norm(), *normalized_);
    ops.project(*normalized_, *delta_in_, *delta_rows_);
    ops.delta_rule(*delta_rows_, delta_.weights, cache, *mixed_);
    add_mixed(ops);
    ops.project(*normalized_, *attention_in_, *attention_rows_);
    ops.attend(*attention_rows_, attention_.weights, cache, *mixed_);
    add_mixed(ops);
    ops.project_gated(*normalized_, *feed_forward_in_, *mixed_);
    add_mixed(ops);
    if (outputs == 0) return;
    ops.select_outputs(*normalized_, 0, outputs, *selected_);
    ops.project(*selected_, *table_, *logits_);
    ops.sample(*logits_, 0);
  }

 private:
  void add_mixed(Operations& ops) { ops.project_add_normalize(*mixed_, *out_, *stream_, norm_.norm(), *normalized_); }
  std::unique_ptr<Rows> activations(int width) {
    return backend_.make_rows(RowsKind::kActivation, kPrefillRows, width);
  }

  Backend& backend_;
  NormWeights norm_;
  TestAttention attention_;
  TestDelta delta_;
  std::vector<Weights> weights_;
  std::unique_ptr<Matrix> table_, attention_in_, delta_in_, feed_forward_in_, out_;
  std::unique_ptr<Rows> stream_ = backend_.make_rows(RowsKind::kFloat, kPrefillRows, kHidden);
  std::unique_ptr<Rows> normalized_ = backend_.make_rows(RowsKind::kNormalized, kPrefillRows, kHidden);
  std::unique_ptr<Rows> delta_rows_ = activations(kDelta.projected_width());
  std::unique_ptr<Rows> attention_rows_ = activations(kAttention.projected_width());
  std::unique_ptr<Rows> mixed_ = activations(kHidden);
  std::unique_ptr<Rows> selected_ = backend_.make_rows(RowsKind::kNormalized, kPrefillRows, kHidden);
  std::unique_ptr<Rows> logits_ = backend_.make_rows(RowsKind::kFloat, kMostOutputs, kVocabulary);
};

// Steps of equal size whose tokens are shared out differently, as sequence 0 grows long between them.
class Script {
 public:
  Script(Random& random, int tokens, int long_length)
      : random_(random), pages_per_sequence_(ceil_div(long_length + 30 * tokens, kPageTokens)) {
    pages_ = random.permutation(kSequences * pages_per_sequence_);
    for (int round = 0; round < 24; ++round) {
      while (round == 12 && positions_[0] < long_length) {
        add_step({std::min(kPrefillRows, long_length - positions_[0])}, 0);
      }
      std::array<int, kSequences> rows{};
      const int sharing = 1 + random.below(kSequences);
      for (int i = 0; i < tokens; ++i) ++rows[(round + random.below(sharing)) % kSequences];
      add_step(rows, std::min(tokens, kMostOutputs));
    }
  }

  CacheCapacity capacity() const { return {.pages = kSequences * pages_per_sequence_, .slots = kSequences}; }

  std::vector<Step> steps;

 private:
  void add_step(const std::array<int, kSequences>& rows, int outputs) {
    Step step{.keep_logits = random_.below(4) != 0};
    for (int i = 0; i < kSequences; ++i) {
      if (rows[i] > 0) add_sequence(i, rows[i], step);
    }
    if (!steps.empty() && !steps.back().outputs.empty()) step.tokens[0] = drawn_token(0);
    for (int i = 0; i < outputs; ++i) {
      step.outputs.push_back({.row = random_.below(static_cast<int>(step.tokens.size())),
                              .temperature = static_cast<float>(random_.below(2)),
                              .top_k = 20 * random_.below(2),
                              .top_p = random_.below(3) == 0 ? 0.9F : 1,
                              .seed = random_.bits(),
                              .first_edit = static_cast<int>(step.edits.size()),
                              .edits = random_.below(2)});
      if (step.outputs.back().edits > 0) step.edits.push_back({random_.below(kVocabulary), 0, 10});
    }
    steps.push_back(std::move(step));
  }

  void add_sequence(int index, int rows, Step& step) {
    const int tentative = random_.below(std::min(rows, kMaxTentative + 1));
    step.sequences.push_back({static_cast<int>(step.tokens.size()), rows, positions_[index],
                              static_cast<int>(step.pages.size()), index, tentative, kept_[index]});
    for (const int token : random_.indices(rows, kVocabulary)) step.tokens.push_back(token);
    for (int page = 0; page < ceil_div(positions_[index] + rows, kPageTokens); ++page) {
      step.pages.push_back(pages_[index * pages_per_sequence_ + page]);
    }
    kept_[index] = random_.below(tentative + 1);
    positions_[index] += rows - tentative + kept_[index];
  }

  Random& random_;
  int pages_per_sequence_;
  std::vector<int> pages_;
  std::array<int, kSequences> positions_{};
  std::array<int, kSequences> kept_{};
};

// Per step: its tokens and logprobs, then any logits. With a program id, two steps are kept in flight.
std::vector<std::vector<float>> play(Tester& tester, TinyModel& model, const Script& script, int program_id) {
  const auto cache = tester.backend.make_cache({{kAttention}, {kDelta}}, script.capacity());
  std::vector<std::vector<float>> results;
  const auto collect = [&] {
    const StepResult result = tester.backend.collect();
    std::vector<float>& values = results.emplace_back();
    for (const Sample& sample : result.samples) {
      values.insert(values.end(), {static_cast<float>(sample.drawn.token), sample.drawn.logprob});
    }
    values.insert(values.end(), result.logits.begin(), result.logits.end());
  };
  const bool overlaps = program_id != 0;
  for (const Step& step : script.steps) {
    const int outputs = static_cast<int>(step.outputs.size());
    tester.backend.launch(step, outputs > 0 ? program_id : 0,
                          [&](Operations& ops) { model.forward(ops, *cache, outputs); });
    if (!overlaps || &step != &script.steps.front()) collect();
  }
  if (overlaps) collect();
  return results;
}

void check_replay(Tester& tester, const WeightFormat& format, int tokens) {
  // A recording names its resources, so no id may serve two cases.
  static std::atomic<int> last_program_id = 0;
  TinyModel model(tester, format);
  const Script script(tester.random, tokens, tester.is_full ? 4300 : 200);
  const auto plain = play(tester, model, script, 0);
  const auto replayed = play(tester, model, script, ++last_program_id);
  BitComparison comparison;
  for (int i = 0; i < std::ssize(plain); ++i) {
    if (replayed[i].size() != plain[i].size())
      fail("step {} gave {} values, not {}", i, replayed[i].size(), plain[i].size());
    if (!plain[i].empty()) comparison.add(i, replayed[i], plain[i]);
  }
  tester.expect("replayed (a row is a step: tokens and logprobs, then logits)", comparison);
  if (same_bits(replayed[0], replayed[1])) tester.report("can fail", "two different steps gave the same results");
}

}  // namespace

void add_replay_cases(Cases& cases) {
  for (const auto& setup : {std::pair{"NVFP4", 1}, {"Q4_K", 4}, {"BF16", 13}, {"Q8_0", 70}}) {
    cases.push_back({fmt::format("replay {} m={}", setup.first, setup.second),
                     [=](Tester& tester) { check_replay(tester, weight_format(setup.first), setup.second); }, false,
                     setup.second == 4});
  }
}

}  // namespace lockstep::check
