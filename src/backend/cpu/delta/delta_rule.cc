#include "backend/cpu/delta/delta_rule.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/simd/scalar_math.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kPastRows = kConvTaps - 1;

// A prepared row is [q | k | v | zeros that a last, partial panel reads | q . k per key head | decays | betas].
struct PreparedLayout {
  explicit PreparedLayout(const DeltaShape& shape)
      : decays_per_head(shape.has_channel_decay() ? shape.head_size : 1),
        dots_at(shape.conv_width() + kPanelRows),
        decays_at(dots_at + shape.key_heads),
        betas_at(decays_at + shape.value_heads * decays_per_head),
        width(betas_at + shape.value_heads) {}

  int64_t decays_per_head;
  int64_t dots_at;
  int64_t decays_at;
  int64_t betas_at;
  int64_t width;
};

float decay_factor(float rate, float floor, float x) {
  const float exponent = floor < 0 ? floor * sigmoid(-rate * x) : rate * softplus(x);
  return exponent > 0 ? 1 / exp_negative(exponent) : exp_negative(-exponent);
}

}  // namespace

// The arithmetic of one call. Its functions run on any thread.
class DeltaRule::Layer {
 public:
  Layer(const Kernels& kernels, const DeltaShape& shape, const DeltaWeights& weights, const FloatRows& projected,
        const FloatRows& gates, const FloatRows& out)
      : state_layout(shape),
        prepared_layout(shape),
        kernels_(kernels),
        shape_(shape),
        size_(shape.head_size),
        taps_(CpuVector::by_tap(weights.conv, shape.conv_width())),
        decay_rates_(CpuVector::values(weights.decay_rate, shape.value_heads, "the decay rate")),
        decay_biases_(CpuVector::values(weights.decay_bias, shape.value_heads * prepared_layout.decays_per_head,
                                        "the decay bias")),
        norm_(kernels, weights.output_norm, size_),
        projected_(projected),
        gates_(gates),
        out_(out) {}

  void prepare(const Run& run, int64_t row, float* prepared) const {
    std::array<const float*, kConvTaps> inputs{};
    for (int64_t tap = 0; tap < kConvTaps; ++tap) inputs[tap] = raw_row(run, row - kPastRows + tap);
    kernels_.convolve(inputs, taps_, prepared, shape_.conv_width());
    std::fill_n(prepared + shape_.conv_width(), kPanelRows, 0.0F);
    for (int64_t head = 0; head < shape_.key_heads; ++head) {
      float* query = prepared + head * size_;
      float* key = query + shape_.key_heads * size_;
      scale_to_length(query, 1 / std::sqrt(static_cast<float>(size_)));
      scale_to_length(key, 1);
      prepared[prepared_layout.dots_at + head] = kernels_.dot(query, key, size_);
    }
    const float* decay_logits = gate_row(run, row) + shape_.output_width();
    const float* beta_logits = inputs.back() + shape_.projected_width() - shape_.value_heads;
    float* decays = prepared + prepared_layout.decays_at;
    for (int64_t head = 0; head < shape_.value_heads; ++head) {
      if (shape_.has_channel_decay()) {
        kernels_.channel_decays(decay_rates_[head], shape_.decay_floor, decay_logits + head * size_,
                                decay_biases_ + head * size_, decays + head * size_, size_);
      } else {
        decays[head] = decay_factor(decay_rates_[head], shape_.decay_floor, decay_logits[head] + decay_biases_[head]);
      }
      prepared[prepared_layout.betas_at + head] = sigmoid(beta_logits[head]);
    }
  }

  // `trial` has room for one panel.
  void scan(const Run& run, int64_t head, const FloatRows& prepared, float* trial) const {
    const int64_t key_head =
        shape_.tiled_heads ? head % shape_.key_heads : head / (shape_.value_heads / shape_.key_heads);
    const auto advance = shape_.has_channel_decay() ? kernels_.advance_channel_delta : kernels_.advance_delta;
    for (int64_t panel = 0; panel < state_layout.panels; ++panel) {
      float* state = run.state + (head * state_layout.panels + panel) * state_layout.panel_floats;
      if (run.sequence->position == 0) std::fill_n(state, state_layout.panel_floats, 0.0F);
      const int64_t column = head * size_ + panel * kPanelRows;
      for (int64_t row = 0; row < run.rows(); ++row) {
        if (row == run.certain_rows()) {
          std::copy_n(state, state_layout.panel_floats, trial);
          state = trial;
        }
        const float* in = prepared.row(run.first_prepared + row);
        const DeltaStep step{.query = in + key_head * size_,
                             .key = in + (shape_.key_heads + key_head) * size_,
                             .value = in + 2 * size_ * shape_.key_heads + column,
                             .query_dot_key = in[prepared_layout.dots_at + key_head],
                             .decay = in + prepared_layout.decays_at + head * prepared_layout.decays_per_head,
                             .beta = in[prepared_layout.betas_at + head]};
        std::array<float, kPanelRows> result;
        advance(step, size_, state, result.data());
        if (row < run.kept) continue;
        std::copy_n(result.data(), std::min(kPanelRows, size_ - panel * kPanelRows), out_row(run, row) + column);
      }
    }
    for (int64_t row = run.kept; row < run.rows(); ++row) {
      float* out = out_row(run, row) + head * size_;
      norm_.apply(out, out);
      const float* gate = gate_row(run, row) + head * size_;
      shape_.has_channel_decay() || shape_.sigmoid_gate ? kernels_.gate_by_sigmoid(gate, out, out, size_)
                                                        : kernels_.gate({Activation::kSilu}, gate, out, out, size_);
    }
  }

  void clear_history(const Run& run) const { std::fill_n(history(run, 0), kPastRows * state_layout.row_floats, 0.0F); }

  void save_history(const Run& run) const {
    for (int64_t i = 0; i < kPastRows + run.sequence->tentative; ++i) {
      const int64_t width = i < kPastRows ? shape_.conv_width() : shape_.projected_width();
      const int64_t row = run.certain_rows() - kPastRows + i;
      std::copy_n(raw_row(run, row), width, history(run, i));
      if (i < kPastRows || !shape_.has_channel_decay()) continue;
      std::copy_n(gate_row(run, row), gates_.width, history(run, i) + state_layout.gates_at);
    }
  }

  const StateLayout state_layout;
  const PreparedLayout prepared_layout;

 private:
  float* history(const Run& run, int64_t index) const {
    return run.state + state_layout.history_at + index * state_layout.row_floats;
  }
  const float* raw_row(const Run& run, int64_t row) const {
    return row < run.kept ? history(run, kPastRows + row) : projected_.row(run.sequence->first_row + row - run.kept);
  }
  // [z | a]
  const float* gate_row(const Run& run, int64_t row) const {
    if (!shape_.has_channel_decay()) return raw_row(run, row) + shape_.conv_width();
    if (row < run.kept) return history(run, kPastRows + row) + state_layout.gates_at;
    return gates_.row(run.sequence->first_row + row - run.kept);
  }
  float* out_row(const Run& run, int64_t row) const { return out_.row(run.sequence->first_row + row - run.kept); }

  void scale_to_length(float* head, float length) const {
    const float scale = length / std::sqrt(kernels_.dot(head, head, size_) + 1e-6F);
    for (int64_t i = 0; i < size_; ++i) head[i] *= scale;
  }

  const Kernels& kernels_;
  const DeltaShape& shape_;
  const int64_t size_;
  const float* taps_;
  const float* decay_rates_;
  const float* decay_biases_;
  const RowNorm norm_;
  const FloatRows projected_;
  const FloatRows gates_;
  const FloatRows out_;
};

int64_t DeltaRule::scratch_bytes(const CacheShape& shape, int64_t step_rows) {
  int64_t bytes = 0;
  for (const DeltaShape& layer : shape.delta_layers) {
    bytes = std::max(bytes, FloatRows::bytes_for(2 * step_rows, PreparedLayout(layer).width));  // kept rows too
  }
  return bytes;
}

void DeltaRule::run(const Step& step, const FloatRows& projected, const FloatRows& gates, const DeltaWeights& weights,
                    const CpuCache& cache, const FloatRows& out) {
  const DeltaShape& shape = cache.shape().delta_layers[weights.layer];
  const Layer layer(processor_.kernels, shape, weights, projected, gates, out);
  runs_.clear();
  int64_t rows = 0;
  for (const StepSequence& sequence : step.sequences) {
    const int64_t kept = sequence.position == 0 ? 0 : sequence.kept;
    runs_.push_back({&sequence, cache.state(sequence.state_slot, weights.layer), kept, rows});
    rows += runs_.back().rows();
  }
  for (const Run& run : runs_) {
    if (run.sequence->position == 0) layer.clear_history(run);
  }

  ThreadPool& pool = processor_.pool;
  const FloatRows prepared = FloatRows::in(prepared_, rows, layer.prepared_layout.width);
  pool.for_each(rows, 1, [&](int64_t row, int) {
    const Run& run = *std::partition_point(
        runs_.begin(), runs_.end(), [row](const Run& other) { return other.first_prepared + other.rows() <= row; });
    layer.prepare(run, row - run.first_prepared, prepared.row(row));
  });
  pool.for_each(std::ssize(runs_) * shape.value_heads, 1, [&](int64_t item, int thread) {
    layer.scan(runs_[item / shape.value_heads], item % shape.value_heads, prepared,
               scratch_[thread].get<float>(layer.state_layout.panel_floats));
  });
  pool.for_each(std::ssize(runs_), 1, [&](int64_t index, int) { layer.save_history(runs_[index]); });
}

}  // namespace lockstep::cpu
