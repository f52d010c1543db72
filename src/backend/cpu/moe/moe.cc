#include "backend/cpu/moe/moe.h"

#include <algorithm>
#include <numeric>

#include "backend/common/validation.h"
#include "backend/cpu/simd/scalar_math.h"

namespace lockstep::cpu {
namespace {

int64_t choices_per_token(const ExpertShape& shape) { return shape.active + (shape.shared_width > 0 ? 1 : 0); }

// Best first, ties to the lower index, with the scores as weights.
void keep_best(const ExpertShape& shape, const float* scores, Choice* choices) {
  int held = 0;
  for (int expert = 0; expert < shape.experts; ++expert) {
    if (held == shape.active && !(scores[expert] > choices[held - 1].weight)) continue;
    held = std::min(held + 1, shape.active);
    int place = held - 1;
    for (; place > 0 && choices[place - 1].weight < scores[expert]; --place) choices[place] = choices[place - 1];
    choices[place] = {expert, scores[expert], 0};
  }
}

void choose_by_softmax(const ExpertShape& shape, const float* logits, Choice* choices) {
  keep_best(shape, logits, choices);
  const float best = choices[0].weight;
  float total = 0;
  for (int rank = 0; rank < shape.active; ++rank) {
    choices[rank].weight = exp_negative(best - choices[rank].weight);
    if (shape.renormalize) total += choices[rank].weight;
  }
  for (int expert = 0; !shape.renormalize && expert < shape.experts; ++expert) {
    total += exp_negative(best - logits[expert]);
  }
  for (int rank = 0; rank < shape.active; ++rank) choices[rank].weight /= total;
}

void choose_by_sigmoid(const CpuExperts& layer, const float* logits, float* scores, Choice* choices) {
  const ExpertShape& shape = layer.shape();
  for (int expert = 0; expert < shape.experts; ++expert) {
    scores[expert] = sigmoid(logits[expert]) + layer.selection_bias()[expert];
  }
  keep_best(shape, scores, choices);
  float total = 0;
  for (int rank = 0; rank < shape.active; ++rank) {
    choices[rank].weight = sigmoid(logits[choices[rank].expert]);
    total += choices[rank].weight;
  }
  for (int rank = 0; shape.renormalize && rank < shape.active; ++rank) choices[rank].weight /= total + 1e-20F;
}

// `scores` is working memory.
void choose(const CpuExperts& layer, const float* logits, float* scores, Choice* choices) {
  const ExpertShape& shape = layer.shape();
  if (shape.scoring == Scoring::kSigmoid) {
    choose_by_sigmoid(layer, logits, scores, choices);
  } else {
    choose_by_softmax(shape, logits, choices);
  }
  for (Choice& choice : std::span(choices, shape.active)) choice.weight *= shape.routed_scale;
  if (shape.shared_width == 0) return;
  choices[shape.active] = {shape.experts, shape.shared_gated ? sigmoid(logits[shape.experts]) : 1, 0};
}

// In the order of matrices_of.
std::vector<std::span<const float>> biases_of(const ExpertsSource& source) {
  if (!source.shape.biased) return std::vector<std::span<const float>>(matrices_of(source).size());
  std::vector<std::span<const float>> biases{source.router_bias};
  for (const ExpertSource& expert : source.routed) {
    const std::span<const float> both = expert.gate_up_bias;
    biases.insert(biases.end(), {both.first(expert.gate.rows), both.last(expert.up.rows), expert.down_bias});
  }
  return biases;
}

}  // namespace

CpuExperts::CpuExperts(const ExpertsSource& source, Arena& arena, ThreadPool& pool) : source_(source) {
  validate_weights(source);
  const auto biases = biases_of(source);
  for (const MatrixView& view : matrices_of(source)) packed_.emplace_back(view, biases[packed_.size()], arena, pool);
}

void CpuExperts::refill(const ExpertsSource& source, ThreadPool& pool) {
  validate_refill(source_, source);
  source_ = source;
  const std::vector<MatrixView> views = matrices_of(source);
  const auto biases = biases_of(source);
  for (size_t i = 0; i < views.size(); ++i) packed_[i].fill(views[i], biases[i], pool);
}

int64_t MoeRunner::scratch_bytes(const ExpertsSource& source, int64_t step_rows) {
  const ExpertShape& shape = source.shape;
  const int64_t rows = step_rows * choices_per_token(shape);
  const int width = std::max(shape.width, shape.shared_width);
  return 2 * FloatRows::bytes_for(step_rows, shape.experts + 1) + FloatRows::bytes_for(rows, source.router.cols) +
         FloatRows::bytes_for(rows, width) + GemmRunner::scratch_bytes(rows, std::max(width, source.router.cols));
}

void MoeRunner::route(const FloatRows& in, const CpuExperts& layer) {
  const FloatRows logits = FloatRows::in(logits_, in.count, layer.shape().experts + 1);
  const FloatRows scores = FloatRows::in(scores_, in.count, layer.shape().experts);
  gemm_runner_.run(in, side_by_side(layer.routers(), logits));
  const int64_t per_token = choices_per_token(layer.shape());
  choices_.resize(in.count * per_token);
  processor_.pool.for_each(in.count, 8, [&](int64_t token, int) {
    choose(layer, logits.row(token), scores.row(token), &choices_[token * per_token]);
  });
}

void MoeRunner::sort_by_expert(int64_t experts) {
  first_rows_.assign(experts + 1, 0);
  for (Choice& choice : choices_) choice.row = first_rows_[choice.expert + 1]++;
  std::partial_sum(first_rows_.begin(), first_rows_.end(), first_rows_.begin());
  for (Choice& choice : choices_) choice.row += first_rows_[choice.expert];
}

// Replaces the rows of experts [first, end), which have one width, by their outputs.
void MoeRunner::run_experts(const CpuExperts& layer, int64_t first, int64_t end, const FloatRows& sorted) {
  const FloatRows rows = sorted.slice(first_rows_[first], first_rows_[end] - first_rows_[first]);
  const FloatRows inner = FloatRows::in(inner_, rows.count, layer.gate(first).rows());
  for (const bool is_down : {false, true}) {
    gemms_.clear();
    for (int64_t index = first; index < end; ++index) {
      const int64_t row = first_rows_[index] - first_rows_[first];
      const int64_t count = first_rows_[index + 1] - first_rows_[index];
      if (count == 0) continue;
      gemms_.push_back(is_down ? Gemm{&layer.down(index), nullptr, row, rows.slice(row, count)}
                               : Gemm{&layer.gate(index), &layer.up(index), row, inner.slice(row, count), false,
                                      layer.shape().gating});
    }
    gemm_runner_.run(is_down ? inner : rows, gemms_);
  }
}

void MoeRunner::run(const FloatRows& in, const FloatRows& routed_by, const CpuExperts& layer, const FloatRows& out,
                    bool accumulate) {
  const int64_t per_token = choices_per_token(layer.shape());
  const int64_t width = in.width;
  route(routed_by, layer);
  sort_by_expert(layer.experts());
  const FloatRows sorted = FloatRows::in(sorted_, std::ssize(choices_), width);
  processor_.pool.for_each(in.count, row_grain(width * per_token), [&](int64_t token, int) {
    for (const Choice& choice : std::span(choices_).subspan(token * per_token, per_token)) {
      std::copy_n(in.row(token), width, sorted.row(choice.row));
    }
  });
  run_experts(layer, 0, layer.shape().experts, sorted);
  if (layer.shape().shared_width > 0) run_experts(layer, layer.shape().experts, layer.shape().experts + 1, sorted);
  processor_.pool.for_each(in.count, row_grain(width * per_token), [&](int64_t token, int) {
    float* sum = out.row(token);
    if (!accumulate) std::fill_n(sum, width, 0.0F);
    for (const Choice choice : std::span(choices_).subspan(token * per_token, per_token)) {
      const float* output = sorted.row(choice.row);
      for (int64_t i = 0; i < width; ++i) sum[i] += choice.weight * output[i];
    }
  });
}

int MoeRunner::latest_choice(const CpuExperts& layer, int token, int rank) const {
  return static_cast<int>(choices_[token * choices_per_token(layer.shape()) + rank].expert);
}

OperationTime MoeRunner::latest_cost(const CpuExperts& layer) const {
  OperationTime cost{.name = "experts"};
  for (int64_t index = 0; index < layer.experts(); ++index) {
    const PackedMatrix& gate = layer.gate(index);
    const int64_t tokens = first_rows_[index + 1] - first_rows_[index];
    if (tokens > 0)
      cost.bytes += static_cast<double>(gate.bytes() + layer.up(index).bytes() + layer.down(index).bytes());
    cost.flops += static_cast<double>(6 * tokens * gate.rows() * gate.cols());
  }
  return cost;
}

}  // namespace lockstep::cpu
