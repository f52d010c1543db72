#include <algorithm>
#include <cmath>

#include "backend/reference/layers.h"
#include "base/parallel.h"

namespace lockstep::reference {
namespace {

void scale_to_length(Floats values, float length) {
  const float scale = length / std::sqrt(dot(values, values) + 1e-6F);
  for (float& value : values) value *= scale;
}

float decay_factor(const DeltaShape& shape, double rate, double x) {
  if (shape.decay_floor < 0) return static_cast<float>(std::exp(shape.decay_floor / (1 + std::exp(rate * x))));
  const double softplus = std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
  return static_cast<float>(std::exp(rate * softplus));
}

// Both kinds of layer are worked on as rows of [q | k | v | z | a | b].
int decays_of(const DeltaShape& shape) { return shape.has_channel_decay() ? shape.output_width() : shape.value_heads; }
int input_width(const DeltaShape& shape) {
  return shape.conv_width() + shape.output_width() + decays_of(shape) + shape.value_heads;
}

Table with_gates(const Table& projected, const Table& gates, const DeltaShape& shape) {
  check_width(gates, 2 * shape.output_width());
  const Table betas = projected.columns(projected.width - shape.value_heads, shape.value_heads);
  return projected.columns(0, shape.conv_width()).beside(gates).beside(betas);
}

// Replaces q, k and v in every row by their convolved, activated and normalised values.
void convolve(Table& rows, const DeltaShape& shape, ConstFloats taps, std::vector<float>& recent) {
  const int width = shape.conv_width();
  for (int i = 0; i < rows.rows(); ++i) {
    const Floats row = rows.row(i);
    recent.insert(recent.end(), row.begin(), row.begin() + width);
    for (int channel = 0; channel < width; ++channel) {
      float sum = 0;
      for (int tap = 0; tap < kConvTaps; ++tap) sum += taps[channel * kConvTaps + tap] * recent[tap * width + channel];
      row[channel] = silu(sum);
    }
    recent.erase(recent.begin(), recent.begin() + width);
    for (int head = 0; head < shape.key_heads; ++head) {
      scale_to_length(run(row, head, shape.head_size), 1 / std::sqrt(static_cast<float>(shape.head_size)));
      scale_to_length(run(row, shape.key_heads + head, shape.head_size), 1);
    }
  }
}

// S = decay S;  S += k (beta (v - S^T k))^T;  o = S^T q;  out = rmsnorm(o) gate(z)
void advance_head(ConstFloats row, int head, const DeltaShape& shape, const DeltaWeights& weights, Floats matrix,
                  Floats out) {
  const int size = shape.head_size;
  const int key_head = shape.tiled_heads ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
  const ConstFloats query = run(row, key_head, size);
  const ConstFloats key = run(row, shape.key_heads + key_head, size);
  const ConstFloats value = run(row, 2 * shape.key_heads + head, size);
  const ConstFloats gate = run(row.subspan(shape.conv_width()), head, size);
  const ConstFloats decays = row.subspan(shape.conv_width() + shape.output_width());
  const float beta = sigmoid(row.last(shape.value_heads)[head]);

  float decay = 0;
  for (int i = 0; i < size; ++i) {
    if (i == 0 || shape.has_channel_decay()) {
      const int index = shape.has_channel_decay() ? head * size + i : head;
      decay = decay_factor(shape, values_of(weights.decay_rate)[head],
                           decays[index] + values_of(weights.decay_bias)[index]);
    }
    for (float& entry : run(matrix, i, size)) entry *= decay;
  }
  std::vector<float> correction(size);
  for (int i = 0; i < size; ++i) add_scaled(correction, key[i], run(matrix, i, size));
  for (int i = 0; i < size; ++i) correction[i] = beta * (value[i] - correction[i]);
  for (int i = 0; i < size; ++i) {
    add_scaled(run(matrix, i, size), key[i], correction);
    add_scaled(out, query[i], run(matrix, i, size));
  }
  rms_normalize(out, weights.output_norm);
  for (int i = 0; i < size; ++i)
    out[i] *= shape.has_channel_decay() || shape.sigmoid_gate ? sigmoid(gate[i]) : silu(gate[i]);
}

// Moves `state` past the rows in `inputs`. `outputs` is zero, or empty to discard them.
void advance(DeltaState& state, ConstFloats inputs, const DeltaShape& shape, const DeltaWeights& weights, int threads,
             Floats outputs) {
  Table rows(std::vector(inputs.begin(), inputs.end()), input_width(shape));
  convolve(rows, shape, values_of(weights.conv), state.recent);
  Table results(rows.rows(), shape.output_width());
  const auto advance_task = [&](int64_t task) {
    const int head = static_cast<int>(task);
    const Floats matrix = run(Floats(state.matrices), head, shape.head_size * shape.head_size);
    for (int i = 0; i < rows.rows(); ++i) {
      advance_head(rows.row(i), head, shape, weights, matrix, run(results.row(i), head, shape.head_size));
    }
  };
  parallel_for(shape.value_heads, advance_task, threads_for(rows.rows() * std::ssize(state.matrices), threads));
  std::copy_n(results.values.begin(), outputs.size(), outputs.begin());
}

}  // namespace

Table delta_rule(const Table& projected, const Table* gates, const DeltaWeights& weights, const Step& step,
                 HostCache& cache, int threads) {
  const DeltaShape& shape = cache.shape().delta_layers.at(weights.layer);
  check_width(projected, shape.projected_width());
  if (shape.has_channel_decay() != (gates != nullptr)) fail("delta layer {} is of the other kind", weights.layer);
  if (std::ssize(values_of(weights.decay_bias)) != decays_of(shape))
    fail("a layer needs {} decay biases", decays_of(shape));
  const Table all_inputs = gates != nullptr ? with_gates(projected, *gates, shape) : projected;
  const size_t in_width = all_inputs.width;
  const size_t out_width = shape.output_width();
  Table out(projected.rows(), shape.output_width());
  for (const StepSequence& sequence : step.sequences) {
    DeltaState& state = cache.state(sequence.state_slot, weights.layer);
    if (sequence.position == 0 || state.matrices.empty()) {
      state.matrices.assign(out_width * shape.head_size, 0);
      state.recent.assign(static_cast<size_t>(kConvTaps - 1) * shape.conv_width(), 0);
      state.tentative.clear();
    }
    if (sequence.kept * in_width > state.tentative.size()) {
      fail("a sequence keeps {} tentative rows of {}", sequence.kept, state.tentative.size() / in_width);
    }
    advance(state, ConstFloats(state.tentative).first(sequence.kept * in_width), shape, weights, threads, {});

    const ConstFloats inputs =
        std::span(all_inputs.values).subspan(sequence.first_row * in_width, sequence.rows * in_width);
    const Floats outputs = std::span(out.values).subspan(sequence.first_row * out_width, sequence.rows * out_width);
    const size_t certain = sequence.rows - sequence.tentative;
    advance(state, inputs.first(certain * in_width), shape, weights, threads, outputs.first(certain * out_width));
    const ConstFloats drafts = inputs.subspan(certain * in_width);
    state.tentative.assign(drafts.begin(), drafts.end());
    if (drafts.empty()) continue;
    DeltaState trial = state;
    advance(trial, drafts, shape, weights, threads, outputs.subspan(certain * out_width));
  }
  return out;
}

}  // namespace lockstep::reference
