// Whole forward passes of a tiny model. Replaying, launching the outputs apart and refilling must each give the bits of
// a plain launch, while everything in the steps changes.

#include <fmt/core.h>

#include <array>
#include <atomic>
#include <deque>
#include <optional>

#include "check/attention/attention.h"
#include "check/delta/delta.h"
#include "check/moe/moe.h"

namespace lockstep::check {
namespace {

constexpr int kHidden = 256;
constexpr int kVocabulary = 500;
constexpr int kSequences = 4;
constexpr int kPrefillRows = 512;
constexpr int kMostOutputs = 4;
constexpr AttentionShape kAttention{2, 1, 128, 64, false, true, 0.088F, 1, 0, 24};
constexpr DeltaShape kDelta{1, 2, 128};
constexpr GroupShape kGroups{2, 128, 128, 0, 128};

struct ModelSetup {
  std::string format;
  std::optional<ExpertSetup> experts;
  bool from_disk = false;
};

// It has every kind of weight. Two of one setup differ in all values and tensor scales.
class TinyModel {
 public:
  TinyModel(Tester& tester, const ModelSetup& setup, const CacheCapacity& capacity)
      : backend_(tester.backend),
        random_(tester.random),
        format_(weight_format(setup.format)),
        cache_(backend_.make_cache({{kAttention}, {kDelta}}, capacity)) {
    if (!setup.experts) return;
    moe_.emplace(random_, *setup.experts);
    ExpertsSource& source = moe_->source;
    source.selection_bias = random_.uniform_vector(source.shape.experts, -0.3F, 0.3F);
    source.from_disk = setup.from_disk;
    for (ExpertSource& expert : source.routed) expert.down.tensor_scale *= random_.uniform(0.5F, 1.5F);
    // A back end need not have experts in every format.
    if (backend_.supports(moe_->needs())) experts_ = backend_.make_experts(source);
  }

  void run_layers(Operations& ops) const {
    ops.count_tokens(*counts_);
    ops.embed(table_, *residual_);
    ops.place_embeddings(*residual_);
    ops.normalize(*residual_, norm_, *normalized_);
    ops.project(*normalized_, delta_in_, *delta_rows_);
    ops.delta_rule(*delta_rows_, delta_.weights, *cache_, *mixed_);
    ops.project_add_normalize(*mixed_, out_, *residual_, norm_, *normalized_);
    ops.project(*normalized_, attention_in_, *attention_rows_);
    ops.attend(*attention_rows_, attention_.weights, *cache_, *attended_);
    ops.project_groups(*attended_, *groups_, *mixed_);
    ops.project_add_normalize(*mixed_, out_, *residual_, norm_, *normalized_);
    ops.project_gated(*normalized_, gate_up_, *mixed_);
    ops.project_add_normalize(*mixed_, out_, *residual_, norm_, experts_ ? *expert_input_ : *normalized_);
    if (experts_) ops.experts_add_normalize(*expert_input_, *experts_, *residual_, norm_, *normalized_);
    ops.keep_hidden(*residual_, norm_);
  }

  void run_outputs(Operations& ops, int outputs) const {
    if (outputs == 0) return;
    ops.select_outputs(*normalized_, nullptr, 0, outputs, *selected_);
    ops.project(*selected_, table_, *logits_);
    ops.sample(*logits_, counts_.get(), 0);
  }

  void refill_from(const TinyModel& other) {
    for (size_t i = 0; i < matrices_.size(); ++i) backend_.refill(*matrices_[i], other.sources_[i]);
    backend_.refill(*groups_, other.group_values_);
    if (experts_) backend_.refill(*experts_, other.moe_->source);
    vectors_.refill(backend_, other.vectors_);
    attention_.vectors.refill(backend_, other.attention_.vectors);
    delta_.vectors.refill(backend_, other.delta_.vectors);
  }

  // Each attempt brings values from `other`, so one that changes anything shows in the next results.
  void attempt_bad_refills(Tester& tester, const TinyModel& other) {
    const auto attempt = [&](const char* what, void (*spoil)(MatrixSource&)) {
      MatrixSource source = other.sources_[1];
      spoil(source);
      tester.expect_error(what, [&] { backend_.refill(*matrices_[1], source); });
    };
    attempt("a refill with a shorter last part", [](MatrixSource& source) { source.parts.back().rows -= 64; });
    attempt("a refill of another type", [](MatrixSource& source) { source.parts.back().type = DType::kQ4_0; });
    attempt("a refill without the bias", [](MatrixSource& source) { source.bias.clear(); });
    tester.expect_error("a refill of too few values",
                        [&] { backend_.refill(*groups_, std::span(other.group_values_).subspan(1)); });
    ExpertsSource experts = other.moe_->source;
    ++experts.shape.active;
    tester.expect_error("a refill of another MoE shape", [&] { backend_.refill(*experts_, experts); });
    backend_.launch(plain_step(1), 0, [](Operations&) {});
    tester.expect_error("a refill during a step", [&] { refill_from(other); });
    backend_.collect();
  }

 private:
  const Matrix& add_matrix(std::initializer_list<int> parts, bool gated = false, int biases = 0) {
    MatrixSource& source = sources_.emplace_back(MatrixSource{{}, random_.uniform_vector(biases, -1, 1), gated});
    for (const int rows : parts) source.parts.push_back(weights_.emplace_back(format_, rows, kHidden, random_).view);
    if (matrices_.empty()) source.parts[0].column_order = nullptr;  // the embedding has no act-order
    return *matrices_.emplace_back(backend_.make_matrix(source));
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int width = kHidden) {
    return backend_.make_rows(kind, kPrefillRows, width);
  }

  Backend& backend_;
  Random& random_;
  const WeightFormat& format_;
  std::unique_ptr<Cache> cache_;
  std::vector<Weights> weights_;
  std::vector<MatrixSource> sources_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
  const Matrix& table_ = add_matrix({kVocabulary});
  const Matrix& attention_in_ = add_matrix({kAttention.query_width(), 128, 128}, false, kAttention.projected_width());
  const Matrix& delta_in_ = add_matrix({kDelta.projected_width()});
  const Matrix& gate_up_ = add_matrix({kHidden, kHidden}, true);
  const Matrix& out_ = add_matrix({kHidden});
  std::vector<float> group_values_ = random_.normal_table(kHidden, kGroups.inputs, 0.09F).values;
  std::unique_ptr<GroupedMatrix> groups_ = backend_.make_grouped(kGroups, group_values_);
  Vectors vectors_;
  Norm norm_{vectors_.add(backend_, random_.uniform_vector(kHidden, 0.5F, 1.5F)), kEpsilon};
  TestAttention attention_{backend_, random_, kAttention, true, 0};
  TestDelta delta_{backend_, random_, kDelta, 0.1F, 0};
  std::optional<TestExperts> moe_;
  std::unique_ptr<Experts> experts_;
  std::unique_ptr<Rows> residual_ = make_rows(RowsKind::kFloat);
  std::unique_ptr<Rows> normalized_ = make_rows(RowsKind::kNormalized);
  std::unique_ptr<Rows> expert_input_ = make_rows(RowsKind::kNormalized);
  std::unique_ptr<Rows> selected_ = make_rows(RowsKind::kNormalized);
  std::unique_ptr<Rows> delta_rows_ = make_rows(RowsKind::kActivation, kDelta.projected_width());
  std::unique_ptr<Rows> attention_rows_ = make_rows(RowsKind::kActivation, kAttention.projected_width());
  std::unique_ptr<Rows> attended_ = make_rows(RowsKind::kActivation);
  std::unique_ptr<Rows> mixed_ = make_rows(RowsKind::kActivation);
  std::unique_ptr<Rows> logits_ = backend_.make_rows(RowsKind::kFloat, kMostOutputs, kVocabulary);
  std::unique_ptr<Rows> counts_ = backend_.make_rows(RowsKind::kFloat, kSequences, kVocabulary);
};

// Steps of equal size whose tokens are shared out differently, as sequence 0 grows long between them.
class Script {
 public:
  // With `has_extras`, some steps bring RoPE positions or embeddings, or ask for hidden rows.
  Script(Random& random, int tokens, int long_length, bool has_extras = false)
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
      if (has_extras) add_extras(steps.back());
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
    add_counts(step);
    for (int i = 0; i < outputs; ++i) {
      step.outputs.push_back({.row = random_.below(static_cast<int>(step.tokens.size())),
                              .temperature = static_cast<float>(random_.below(2)),
                              .top_k = 20 * random_.below(2),
                              .top_p = random_.below(3) == 0 ? 0.9F : 1,
                              .repetition_penalty = 2,
                              .frequency_penalty = 3,
                              .counts = random_.below(kSequences + 1) - 1,
                              .seed = random_.bits(),
                              .first_edit = static_cast<int>(step.edits.size()),
                              .edits = random_.below(2)});
      if (step.outputs.back().edits > 0) step.edits.push_back({random_.below(kVocabulary), 0, 10});
      if (random_.below(3) != 0) continue;
      step.outputs.back().first_mask_word = static_cast<int>(step.masks.size());
      for (int word = 0; word < ceil_div(kVocabulary, 32); ++word) step.masks.push_back(random_.bits() >> 32);
    }
    steps.push_back(std::move(step));
  }

  // The first step starts all places afresh, and the others count their tokens in none, one or more of them.
  void add_counts(Step& step) {
    step.counted_tokens = step.tokens;
    const int places = steps.empty() ? kSequences : random_.below(kSequences + 1);
    for (int place = 0; place < places; ++place) {
      step.count_updates.push_back(
          {.place = place, .restarts = steps.empty() ? 1 : 0, .reply_tokens = static_cast<int>(step.tokens.size())});
    }
  }

  void add_extras(Step& step) {
    const int tokens = static_cast<int>(step.tokens.size());
    const bool has_positions = random_.below(2) == 0;
    for (int row = 0; has_positions && row < tokens; ++row) {
      step.rope_positions.push_back({random_.below(5000), random_.below(50), random_.below(50)});
    }
    if (random_.below(2) == 0) step.hidden_rows = random_.indices(1, tokens);
    if (random_.below(2) == 0) step.embedded_rows = random_.indices(1, tokens);
    if (!step.embedded_rows.empty()) step.embeddings = random_.uniform_vector(kHidden, -0.1F, 0.1F);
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

// For each step: its hidden rows, its tokens and logprobs, and any logits.
using Results = std::vector<std::vector<float>>;

// A recording names its resources, so no id may serve two models.
int new_program_id() {
  static std::atomic<int> last = 0;
  return ++last;
}

// With a program id, two launches are kept in flight.
Results play(Backend& backend, const TinyModel& model, const Script& script, int program_id,
             bool outputs_apart = false) {
  Results results(script.steps.size());
  std::deque<size_t> in_flight;
  const auto collect_down_to = [&](size_t left) {
    for (; in_flight.size() > left; in_flight.pop_front()) {
      const StepResult result = backend.collect();
      std::vector<float>& values = results[in_flight.front()];
      values.insert(values.end(), result.hidden.begin(), result.hidden.end());
      for (const Sample& sample : result.samples) {
        values.insert(values.end(), {static_cast<float>(sample.drawn.token), sample.drawn.logprob});
      }
      values.insert(values.end(), result.logits.begin(), result.logits.end());
    }
  };
  for (size_t index = 0; index < script.steps.size(); ++index) {
    const auto launch = [&](const Step& step, int id) {
      backend.launch(step, id, [&](Operations& ops) {
        if (!step.tokens.empty()) model.run_layers(ops);
        model.run_outputs(ops, static_cast<int>(step.outputs.size()));
      });
      in_flight.push_back(index);
      collect_down_to(program_id != 0 ? 1 : 0);
    };
    Step step = script.steps[index];
    const int id = step.outputs.empty() ? 0 : program_id;
    Step outputs{.edits = step.edits, .masks = step.masks, .keep_logits = step.keep_logits};
    if (outputs_apart) std::swap(outputs.outputs, step.outputs);
    launch(step, id);
    if (!outputs.outputs.empty()) launch(outputs, 0);
  }
  collect_down_to(0);
  return results;
}

void expect_same(Tester& tester, const std::string& rule, const Results& got, const Results& expected) {
  BitComparison comparison;
  for (int i = 0; i < std::ssize(expected); ++i) {
    if (got[i].size() != expected[i].size())
      fail("step {} gave {} values, not {}", i, got[i].size(), expected[i].size());
    if (!expected[i].empty()) comparison.add(i, got[i], expected[i]);
  }
  tester.expect(rule + " (a row is a step: hidden rows, tokens and logprobs, then logits)", comparison);
}

void check_replay(Tester& tester, const char* format, int tokens, bool has_extras) {
  const Script script(tester.random, tokens, tester.is_full ? 4300 : 200, has_extras);
  const TinyModel model(tester, {format}, script.capacity());
  const Results plain = play(tester.backend, model, script, 0);
  expect_same(tester, "replayed", play(tester.backend, model, script, new_program_id()), plain);
  expect_same(tester, "outputs apart", play(tester.backend, model, script, new_program_id(), true), plain);
  if (same_bits(plain[0], plain[1])) tester.report("can fail", "two different steps gave the same results");
}

// Both models are made before any step is recorded, since making a resource may discard recordings. A recording that
// survives the refill then serves more of the second pass than of the first, which had to make it.
void check_refill(Tester& tester, const ModelSetup& setup, int tokens, bool attempts_bad_ones) {
  Backend& backend = tester.backend;
  const Script script(tester.random, tokens, 0);
  TinyModel model(tester, setup, script.capacity());
  const TinyModel fresh(tester, setup, script.capacity());
  const Results expected = play(backend, fresh, script, 0);
  const int id = new_program_id();
  const int64_t at_start = backend.replayed_steps();
  const Results before = play(backend, model, script, id);
  const int64_t at_refill = backend.replayed_steps();
  if (same_bits(before[0], expected[0])) tester.report("can fail", "two different models gave the same results");
  if (attempts_bad_ones) {
    model.attempt_bad_refills(tester, fresh);
    return expect_same(tester, "after refused refills", play(backend, model, script, 0), before);
  }
  model.refill_from(fresh);
  expect_same(tester, "refilled", play(backend, model, script, id), expected);
  if (at_refill > at_start && backend.replayed_steps() - at_refill <= at_refill - at_start) {
    tester.report("refilled", "the recordings were discarded");
  }
}

}  // namespace

void add_program_cases(Cases& cases) {
  const auto add_replay = [&](const char* format, int tokens, bool has_extras = false) {
    cases.push_back({fmt::format("replay {} m={}{}", format, tokens, has_extras ? " with extras" : ""),
                     [=](Tester& tester) { check_replay(tester, format, tokens, has_extras); }, false, tokens == 4});
  };
  for (const auto& [format, tokens] : {std::pair{"NVFP4", 1}, {"Q4_K", 4}, {"BF16", 13}, {"Q8_0", 70}}) {
    add_replay(format, tokens);
  }
  for (const int tokens : {1, 4, 20}) add_replay("Q4_0", tokens, true);

  const auto add_refill = [&](const std::string& name, const ModelSetup& setup, int tokens, int bits = 16) {
    cases.push_back({fmt::format("refill {} m={}{}", name, tokens, bits < 16 ? fmt::format(" a{}", bits) : ""),
                     [=](Tester& tester) { check_refill(tester, setup, tokens, name == "refusals"); }, false,
                     name == "NVFP4", bits});
  };
  const auto model_in = [](const char* format, int experts = 4, int resident = 0) {
    return ModelSetup{format, {{format, format, kHidden, {experts, 2, 256, 256, true, Scoring::kSigmoid}, resident}}};
  };
  for (const WeightFormat& format : weight_formats()) {
    const ModelSetup setup = model_in(format.name.c_str());
    add_refill(format.name, setup, 2);
    if (format.type == DType::kFp8) add_refill(format.name, setup, 2, 8);
    if (format.type == DType::kNvfp4 || format.type == DType::kNvfp4Planes) add_refill(format.name, setup, 2, 4);
  }
  add_refill("NVFP4", model_in("NVFP4"), 20);
  ModelSetup offloaded = model_in("NVFP4", 40, 20);
  add_refill("experts in host memory", offloaded, 2);
  offloaded.from_disk = true;
  add_refill("experts on disk", offloaded, 2);
  add_refill("refusals", model_in("BF16"), 2);
}

}  // namespace lockstep::check
