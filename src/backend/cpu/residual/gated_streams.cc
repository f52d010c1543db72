#include "backend/cpu/residual/gated_streams.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/common/ngrams.h"
#include "backend/cpu/simd/scalar_math.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kPieceChannels = 512;

int64_t ring_floats(const NgramShape& shape) { return int64_t{ngram_ring_rows(shape)} * kStreams * shape.width; }

float ngram_gate(float score) {
  return sigmoid(score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), kLeastNgramScore)), score));
}

}  // namespace

void add_to_streams(const float* branch, const float* logits, int64_t width, float* streams) {
  for (int64_t s = 0; s < kStreams; ++s, streams += width) {
    const float share = 2 * sigmoid(logits[s] / kStreams);
    for (int64_t i = 0; i < width; ++i) streams[i] += share * branch[i];
  }
}

void activate_low(const float* low, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = low[i] / kStreams * sigmoid(low[i] / kStreams);
}

void blend_streams(const Kernels& kernels, const float* normed, float* gates, int64_t width, float* out) {
  static_assert(kStreams == 4);
  kernels.gate_by_sigmoid(gates, normed, gates, kStreams * width);
  for (int64_t i = 0; i < width; ++i) {
    out[i] = (gates[i] + gates[width + i] + gates[2 * width + i] + gates[3 * width + i]) / kStreams;
  }
}

int64_t ngram_state_bytes(const NgramShape& shape) {
  return round_up<int64_t>((ring_floats(shape) + ngram_ring_rows(shape)) * int64_t{sizeof(float)}, kCacheLine);
}

int64_t Ngrams::scratch_bytes(const CacheShape& shape, int64_t step_rows) {
  return shape.ngram_layers.empty() ? 0
                                    : FloatRows::bytes_for(step_rows, int64_t{kStreams} * shape.ngram_layers[0].width);
}

void Ngrams::look_up(const Step& step, std::span<const TokenId> tokens, const NgramWeights& weights,
                     const CpuCache& cache, const FloatRows& out) const {
  const NgramShape& shape = cache.shape().ngram_layers[weights.layer];
  const std::vector<TokenId> ngrams = step_ngrams(shape, step, tokens, [&](int slot) {
    return std::span(reinterpret_cast<TokenId*>(cache.ngram_state(slot, weights.layer) + ring_floats(shape)),
                     ngram_ring_rows(shape));
  });
  processor_.pool.for_each(out.count, 1, [&](int64_t row, int) {
    look_up_ngram(shape, *weights.table, std::span(ngrams).subspan(row * shape.order(), shape.order()),
                  std::span(out.row(row), out.width));
  });
}

void Ngrams::add(const Step& step, const FloatRows& projected, const FloatRows& queries, const NgramWeights& weights,
                 const CpuCache& cache, const FloatRows& streams) {
  const Kernels& kernels = processor_.kernels;
  const NgramShape& shape = cache.shape().ngram_layers[weights.layer];
  const int64_t width = shape.width;
  const StreamNorm key_norm(kernels, weights.key_norm, width);
  const StreamNorm conv_norm(kernels, weights.conv_norm, width);
  const float* taps = CpuVector::by_tap(weights.conv, streams.width);
  std::vector<float*> rings;
  for (const StepSequence& sequence : step.sequences)
    rings.push_back(cache.ngram_state(sequence.state_slot, weights.layer));

  const FloatRows inputs = FloatRows::in(inputs_, streams.count, streams.width);
  processor_.pool.for_each(streams.count * kStreams, row_grain(width), [&](int64_t item, int) {
    const int64_t row = item / kStreams;
    const int64_t stream = item % kStreams;
    float* input = inputs.row(row) + stream * width;
    key_norm.apply(stream, projected.row(row) + stream * width, input);
    const float gate =
        ngram_gate(kernels.dot(input, queries.row(row) + stream * width, width) / std::sqrt(static_cast<float>(width)));
    for (int64_t i = 0; i < width; ++i) {
      input[i] = gate * projected.row(row)[streams.width + i];
      streams.row(row)[stream * width + i] += input[i];
    }
    conv_norm.apply(stream, input, input);
  });

  // A thread takes some channels of a sequence through all its rows.
  const int64_t pieces = ceil_div(streams.width, kPieceChannels);
  processor_.pool.for_each(std::ssize(rings) * pieces, 1, [&](int64_t item, int) {
    const StepSequence& sequence = step.sequences[item / pieces];
    const int64_t first = item % pieces * kPieceChannels;
    const int64_t count = std::min(kPieceChannels, streams.width - first);
    const auto in_ring = [&](int position) {
      return rings[item / pieces] + position % ngram_ring_rows(shape) * streams.width + first;
    };
    const std::array<float, kPieceChannels> zeros{};
    std::array<float, kConvTaps * kPieceChannels> own_taps;
    std::array<float, kPieceChannels> convolved;
    for (int tap = 0; tap < kConvTaps; ++tap)
      std::copy_n(taps + tap * streams.width + first, count, &own_taps[tap * count]);
    for (int i = 0; i < sequence.rows; ++i) {
      std::copy_n(inputs.row(sequence.first_row + i) + first, count, in_ring(sequence.position + i));
      std::array<const float*, kConvTaps> tapped;
      for (int tap = 0; tap < kConvTaps; ++tap) {
        const int earlier = sequence.position + i - (kConvTaps - 1 - tap) * shape.order();
        tapped[tap] = earlier < 0 ? zeros.data() : in_ring(earlier);
      }
      kernels.convolve(tapped, own_taps.data(), convolved.data(), count);
      float* sums = streams.row(sequence.first_row + i) + first;
      for (int64_t channel = 0; channel < count; ++channel) sums[channel] += convolved[channel];
    }
  });
}

}  // namespace lockstep::cpu
