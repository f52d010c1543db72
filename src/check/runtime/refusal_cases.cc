// What a back end must refuse, with an Error and before it writes anything.

#include <fmt/core.h>

#include <optional>
#include <utility>

#include "check/attention/attention.h"
#include "check/delta/delta.h"
#include "check/mla/mla.h"
#include "check/moe/moe.h"

namespace lockstep::check {
namespace {

using enum RowsKind;

constexpr int kRows = 4;
constexpr int kWidth = 128;
constexpr AttentionShape kAttention{1, 1, 128, 128};
constexpr DeltaShape kDelta{1, 1, 128};
constexpr DeltaShape kKda{1, 1, 128, false, 128};
constexpr LatentShape kLatent{2, 512, 64, 0, 64, 0.05F, {2, 128, 4, 8}};

// The wrong sizes that an argument is tried at.
enum Misfit : uint8_t { kNarrower = 1, kWider = 2, kOtherWidth = kNarrower | kWider, kFewerRows = 4 };

struct Argument {
  RowsKind kind;
  int misfits = 0;
  int width = kWidth;
  std::optional<RowsKind> other_kind;  // that is allowed too
};

using Arguments = std::vector<std::unique_ptr<Rows>>;

struct Call {
  const char* name;
  std::vector<Argument> arguments;
  std::function<void(Operations&, const Arguments&)> body;
};

// Weights for one valid call of every operation.
class EveryOperation {
 public:
  explicit EveryOperation(Tester& tester) : tester_(tester) {}

  std::vector<Call> calls() const {
    const Argument floats{kFloat};
    const Argument residual{kFloat, kOtherWidth};
    const Argument normalized{kNormalized};
    const Argument held{kNormalized, kOtherWidth};
    const Argument input{kActivation, kOtherWidth, kWidth, kNormalized};
    const Argument out{kActivation};
    const Argument streams{kFloat, 0, kStreams * kWidth};
    const Argument mixing{kFloat, kFewerRows, kMixingWidth};
    const auto mixer_input = [](int width) { return Argument{kActivation, kOtherWidth, width}; };
    // The operation, its rows, and its arguments with those rows as r(0), r(1) and so on.
#define LOCKSTEP_CALL(name, rows, ...)                                              \
  Call {                                                                            \
#name, std::vector<Argument> rows, [&](Operations& ops, const Arguments& given) { \
         const auto r = [&](int index) -> Rows& { return *given[index]; };   \
         ops.name(__VA_ARGS__);                                        \
       } \
  }
    return {
        LOCKSTEP_CALL(embed, ({residual}), *matrix_, r(0)),
        LOCKSTEP_CALL(place_embeddings, ({residual}), r(0)),
        LOCKSTEP_CALL(join_draft_input, ({floats, floats, {kActivation, 0, 2 * kWidth}}), r(0), norm_, r(1), norm_,
                      norm_, r(2)),
        LOCKSTEP_CALL(project, ({input, {kActivation, kOtherWidth | kFewerRows, kWidth, kFloat}}), r(0), *matrix_,
                      r(1)),
        LOCKSTEP_CALL(project_gated, ({input, {kActivation, kOtherWidth}}), r(0), *gated_, r(1)),
        LOCKSTEP_CALL(project_add_normalize, ({input, residual, normalized}), r(0), *matrix_, r(1), norm_, r(2)),
        LOCKSTEP_CALL(project_groups, ({{kActivation, kNarrower, 192}, {kActivation, kOtherWidth}}), r(0), *groups_,
                      r(1)),
        LOCKSTEP_CALL(project_floats, ({floats, {kFloat, kWider | kFewerRows, 64}}), r(0), *floats_, r(1)),
        LOCKSTEP_CALL(attend, ({mixer_input(kAttention.projected_width()), out}), r(0), attention_.weights, *cache_,
                      r(1)),
        LOCKSTEP_CALL(attend_latent,
                      ({mixer_input(kLatent.query_width()),
                        mixer_input(kLatent.absorbed_width()),
                        mixer_input(kLatent.key_width()),
                        {kActivation, 0, kLatent.absorbed_width()}}),
                      r(0), r(1), r(2), latent_.weights, *cache_, r(3)),
        LOCKSTEP_CALL(delta_rule, ({mixer_input(kDelta.projected_width()), out}), r(0), delta_.weights, *cache_, r(1)),
        LOCKSTEP_CALL(channel_delta_rule, ({mixer_input(kKda.projected_width()), mixer_input(2 * kWidth), out}), r(0),
                      r(1), kda_.weights, *cache_, r(2)),
        LOCKSTEP_CALL(mix_experts, ({normalized, normalized, floats}), r(0), r(1), *experts_, r(2)),
        LOCKSTEP_CALL(experts_add_normalize, ({normalized, floats, normalized}), r(0), *experts_, r(1), norm_, r(2)),
        LOCKSTEP_CALL(normalize, ({floats, normalized}), r(0), norm_, r(1)),
        LOCKSTEP_CALL(scale, ({floats}), r(0), 2),
        LOCKSTEP_CALL(merge_branches, ({floats, residual}), r(0), norm_, r(1), norm_),
        LOCKSTEP_CALL(add_branch, ({{kFloat, kFewerRows}, floats, normalized}), r(0), norm_, r(1), 2, norm_, r(2)),
        LOCKSTEP_CALL(gather_streams, ({streams, mixing, residual, normalized}), r(0), &mixing_, r(1), r(2), norm_,
                      r(3)),
        LOCKSTEP_CALL(scatter_streams, ({residual, mixing, streams}), r(0), &r(1), r(2)),
        LOCKSTEP_CALL(keep_hidden, ({residual}), r(0), norm_),
        LOCKSTEP_CALL(hold_rows, ({normalized, held}), r(0), r(1)),
        LOCKSTEP_CALL(select_outputs, ({normalized, held, normalized}), r(0), &r(1), 0, kRows, r(2)),
        LOCKSTEP_CALL(soft_cap, ({floats}), r(0), 30),
        LOCKSTEP_CALL(count_tokens, ({floats}), r(0)),
        LOCKSTEP_CALL(sample, ({floats, residual}), r(0), &r(1), 0),
    };
#undef LOCKSTEP_CALL
  }

 private:
  Tester& tester_;
  Backend& backend_ = tester_.backend;
  Random& random_ = tester_.random;
  const NormWeights norm_weights_ = tester_.make_norm(kWidth);
  const Norm norm_ = norm_weights_.norm();
  const NormWeights base_ = tester_.make_norm(kMixingWidth);
  const MixingWeights mixing_{base_.vector.get(), {1, 1, 1}, 1e-5F, 1e-6F, 20};
  const Weights weights_{weight_format("Q8_0"), kWidth, kWidth, random_};
  const std::unique_ptr<Matrix> matrix_ = backend_.make_matrix({{weights_.view}});
  const std::unique_ptr<Matrix> gated_ = backend_.make_matrix({{weights_.view, weights_.view}, {}, true});
  const std::vector<float> values_ = random_.normal_table(kWidth, 64).values;
  const std::unique_ptr<Vector> floats_ = backend_.make_vector(values_);
  const std::unique_ptr<GroupedMatrix> groups_ = backend_.make_grouped({2, 64, 64, 64, 64}, values_);
  const TestExperts moe_{random_, {"BF16", "BF16", kWidth, {.experts = 8, .active = 2, .width = 64}}};
  const std::unique_ptr<Experts> experts_ = backend_.make_experts(moe_.source);
  const TestAttention attention_{backend_, random_, kAttention, false, 0};
  const TestDelta delta_{backend_, random_, kDelta, 0.1F, 0};
  const TestDelta kda_{backend_, random_, kKda, 0.1F, 1};
  const TestLatent latent_{backend_, random_, kLatent, 0};
  const std::unique_ptr<Cache> cache_ =
      backend_.make_cache({{kAttention}, {kDelta, kKda}, KvType::k16Bit, {kLatent}}, {.pages = 1, .slots = 1});
};

// It has something for every operation to do.
Step busy_step() {
  Step step = plain_step(kRows);
  step.outputs.resize(kRows);
  step.source_rows.resize(kRows);
  step.embedded_rows = step.hidden_rows = {1};
  step.embeddings.resize(kWidth);
  step.count_updates = {{.place = 1, .reply_tokens = 1}};
  step.counted_tokens = {0};
  step.holds = {{.row = 1}};
  return step;
}

// Each argument in turn is of another kind or size. The control is the same call as it should be, which must run.
void check_arguments(Tester& tester, bool by_kind) {
  const EveryOperation operations(tester);
  for (const Call& call : operations.calls()) {
    Arguments rows;
    for (const Argument& one : call.arguments) rows.push_back(tester.random_rows(one.kind, kRows, one.width));
    const StepProgram program = [&](Operations& ops) { call.body(ops, rows); };
    for (size_t i = 0; i < rows.size(); ++i) {
      const Argument& right = call.arguments[i];
      const auto expect_refusal = [&](const char* what, RowsKind kind, int count, int width) {
        std::unique_ptr<Rows> kept = std::exchange(rows[i], tester.random_rows(kind, count, width));
        std::vector<const Rows*> all;
        for (const auto& one : rows) all.push_back(one.get());
        tester.expect_refusal(fmt::format("{} with rows {} {}", call.name, i, what), busy_step(), all, program);
        rows[i] = std::move(kept);
      };
      for (const auto& [kind, what] :
           {std::pair{kFloat, "in FP32"}, {kActivation, "as activations"}, {kNormalized, "normalised"}}) {
        if (by_kind && kind != right.kind && kind != right.other_kind) expect_refusal(what, kind, kRows, right.width);
      }
      const int misfits = by_kind ? 0 : right.misfits;
      if ((misfits & kNarrower) != 0) expect_refusal("too narrow", right.kind, kRows, right.width - 64);
      if ((misfits & kWider) != 0) expect_refusal("too wide", right.kind, kRows, right.width + 64);
      if ((misfits & kFewerRows) != 0) expect_refusal("too few", right.kind, kRows - 1, right.width);
    }
    tester.run(busy_step(), program);
  }
}

void check_norm_refusal(Tester& tester) {
  const NormWeights norm = tester.make_norm(64);
  const NormWeights wide = tester.make_norm(128);
  const auto branch = tester.random_rows(kFloat, kRows, 64);
  const auto residual = tester.random_rows(kFloat, kRows, 64);
  const auto normalized = tester.random_rows(kNormalized, kRows, 64);
  tester.expect_refusal(
      "a branch's norm of the wrong width", plain_step(kRows), {residual.get()},
      [&](Operations& ops) { ops.add_branch(*branch, wide.norm(), *residual, 2, norm.norm(), *normalized); });
}

void check_step_refusals(Tester& tester) {
  const auto expect_refusal = [&](const char* what, void (*spoil)(Step&), int program_id = 0) {
    Step step = busy_step();
    spoil(step);
    if (!tester.expect_error(what, [&] { tester.backend.launch(step, program_id, [](Operations&) {}); })) {
      tester.backend.collect();
    }
  };
  expect_refusal("a sequence with too few rows", [](Step& step) { step.sequences[0].rows = 3; });
  expect_refusal("a sequence of drafts alone", [](Step& step) { step.sequences[0].tentative = kRows; });
  expect_refusal("too few RoPE positions", [](Step& step) { step.rope_positions.resize(kRows - 1); });
  expect_refusal("an embedded row past the end", [](Step& step) { step.embedded_rows = {kRows}; });
  expect_refusal("embedded rows out of order", [](Step& step) { step.embedded_rows = {2, 1}; });
  expect_refusal("a hidden row past the end", [](Step& step) { step.hidden_rows = {kRows}; });
  expect_refusal(
      "recording a step of outputs alone", [](Step& step) { step = {.outputs = step.outputs}; }, 1);
  tester.run(busy_step(), [](Operations&) {});
}

void check_place_refusals(Tester& tester) {
  const auto normalized = tester.random_rows(kNormalized, kRows, kWidth);
  const auto selected = tester.random_rows(kNormalized, kRows, kWidth);
  const auto held = tester.random_rows(kNormalized, 2, kWidth);
  const auto logits = tester.random_rows(kFloat, kRows, kWidth);
  const auto counts = tester.random_rows(kFloat, 2, kWidth);
  const auto expect_refusal = [&](const char* what, const StepProgram& program, void (*spoil)(Step&)) {
    Step step = busy_step();
    tester.run(step, program);
    spoil(step);
    tester.expect_refusal(what, step, {selected.get(), held.get(), counts.get()}, program);
  };
  const StepProgram hold = [&](Operations& ops) { ops.hold_rows(*normalized, *held); };
  expect_refusal("holding a row past the end", hold, [](Step& step) { step.holds[0].row = kRows; });
  expect_refusal("holding in a place past the end", hold, [](Step& step) { step.holds[0].place = 1000; });
  expect_refusal("holding two rows in one place", hold, [](Step& step) { step.holds.emplace_back(); });
  expect_refusal(
      "a row that was never held",
      [&](Operations& ops) { ops.select_outputs(*normalized, held.get(), 0, kRows, *selected); },
      [](Step& step) { step.outputs[0].row = held_row(2); });
  const StepProgram count = [&](Operations& ops) { ops.count_tokens(*counts); };
  expect_refusal("counting an unknown token", count, [](Step& step) { step.counted_tokens = {kWidth}; });
  expect_refusal("counting too many tokens", count, [](Step& step) { step.count_updates[0].reply_tokens = 2; });
  expect_refusal("counting twice in one place", count, [](Step& step) { step.count_updates.push_back({.place = 1}); });
  expect_refusal(
      "counts that were never made", [&](Operations& ops) { ops.sample(*logits, counts.get(), 0); },
      [](Step& step) { step.outputs[0].counts = 2; });
}

// Cases elsewhere check that `supports` admits what runs, and that what it admits runs.
void check_unsupported(Tester& tester) {
  const auto expect_obstacle = [&](const std::string& what, const Needs& needs) {
    if (tester.support(needs)) tester.report("supports", what + " was accepted");
  };
  const MatrixSource ragged{{{DType::kQ4_K, 64, 320}}};
  const MatrixSource uneven{{{DType::kBF16, 64, 64}, {DType::kBF16, 128, 64}}, {}, true};
  const TestExperts greedy(tester.random, {"BF16", "BF16", 256, {.experts = 2, .active = 3, .width = 64}});
  expect_obstacle("a row that ends inside a block", {.matrices = {&ragged}});
  expect_obstacle("a gate and an up of two sizes", {.matrices = {&uneven}});
  expect_obstacle("a grouped GEMM of no groups", {.groups = {{0, 64, 64}}});
  expect_obstacle("choosing 3 of 2 experts", {.experts = {&greedy.source}});
  expect_obstacle("3 query heads over 2 key heads", {.cache = {{{3, 2, 128, 128}}}});
  expect_obstacle("3 value heads over 2 key heads", {.cache = {.delta_layers = {{2, 3, 128}}}});
  expect_obstacle("MLA with no heads", {.cache = {.latent_layers = {{0, 512}}}});
}

}  // namespace

void add_refusal_cases(Cases& cases) {
  cases.push_back({"supports no malformed model", check_unsupported});
  cases.push_back({"refuses malformed steps", check_step_refusals});
  cases.push_back({"refuses rows of the wrong kind", [](Tester& tester) { check_arguments(tester, true); }});
  cases.push_back({"refuses mismatched rows", [](Tester& tester) { check_arguments(tester, false); }});
  cases.push_back({"refuses malformed places", check_place_refusals});
  cases.push_back({"refuses mismatched norms", check_norm_refusal});
}

}  // namespace lockstep::check
