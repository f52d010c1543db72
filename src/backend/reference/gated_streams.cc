#include "backend/reference/gated_streams.h"

#include <algorithm>
#include <cmath>

#include "backend/common/ngrams.h"

namespace lockstep::reference {
namespace {

void check_streams(const Table& streams, int rows, int width) {
  check_width(streams, kStreams * width);
  if (streams.rows() != rows) fail("{} rows of streams cannot serve {} tokens", streams.rows(), rows);
}

// Each stream gets the value times a gate that says how well its key and its query agree.
Table gated_values(const Table& projected, const Table& queries, const Norm& key_norm) {
  const int width = queries.width / kStreams;
  const Table keys = normed_streams(projected.columns(0, queries.width), key_norm);
  Table gated(queries.rows(), queries.width);
  for (int token = 0; token < gated.rows(); ++token) {
    for (int s = 0; s < kStreams; ++s) {
      const float score =
          dot(run(keys.row(token), s, width), run(queries.row(token), s, width)) / std::sqrt(static_cast<float>(width));
      const float root = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), kLeastNgramScore)), score);
      add_scaled(run(gated.row(token), s, width), sigmoid(root), projected.row(token).last(width));
    }
  }
  return gated;
}

}  // namespace

Table normed_streams(Table streams, const Norm& norm) {
  const int width = streams.width / kStreams;
  if (norm.weight == nullptr || std::ssize(values_of(norm.weight)) != kStreams * width ||
      kStreams * width != streams.width) {
    fail("the norm of {} streams needs a weight for each of their {} values", kStreams, streams.width);
  }
  for (int token = 0; token < streams.rows(); ++token) {
    for (int s = 0; s < kStreams; ++s) {
      const Floats stream = run(streams.row(token), s, width);
      const ConstFloats weights = run(values_of(norm.weight), s, width);
      const float squares = dot(stream, stream);
      const float scale =
          std::isfinite(squares) ? 1 / std::sqrt(squares / static_cast<float>(width) + norm.epsilon) : NAN;
      for (int i = 0; i < width; ++i) stream[i] = stream[i] * scale * weights[i];
    }
  }
  return streams;
}

Table with_branch(Table streams, const Table& branch, const Table& low) {
  check_streams(streams, branch.rows(), branch.width);
  if (low.rows() != branch.rows() || low.width < kStreams) fail("each row of a branch needs {} logits", kStreams);
  for (int token = 0; token < streams.rows(); ++token) {
    for (int s = 0; s < kStreams; ++s) {
      const float share = 2 * sigmoid(low.row(token).last(kStreams)[s] / kStreams);
      add_scaled(run(streams.row(token), s, branch.width), share, branch.row(token));
    }
  }
  return streams;
}

Table blended(const Table& normed, Table low, const GroupShape& shape, ConstFloats up) {
  for (float& value : low.values) value = silu(value / kStreams);
  const Table gates = multiply_groups(low, shape, up);
  Table mean(normed.rows(), normed.width / kStreams);
  check_streams(gates, mean.rows(), mean.width);
  for (int token = 0; token < mean.rows(); ++token) {
    for (int i = 0; i < normed.width; ++i) {
      mean.row(token)[i % mean.width] += sigmoid(gates.row(token)[i]) * normed.row(token)[i] / kStreams;
    }
  }
  return mean;
}

Table ngram_embeddings(std::span<const TokenId> tokens, const NgramWeights& weights, int width, const Step& step,
                       HostCache& cache) {
  const NgramShape& shape = cache.shape().ngram_layers.at(weights.layer);
  validate_lookup(shape, weights.table, width);
  const std::vector<TokenId> ngrams = step_ngrams(
      shape, step, tokens, [&](int slot) { return std::span(cache.ngram_state(slot, weights.layer).tokens); });
  Table out(static_cast<int>(tokens.size()), width);
  for (int row = 0; row < out.rows(); ++row) {
    look_up_ngram(shape, *weights.table, run(std::span(ngrams), row, shape.order()), out.row(row));
  }
  return out;
}

Table with_ngrams(Table streams, const Table& projected, const Table& queries, const NgramWeights& weights,
                  const Step& step, HostCache& cache) {
  const NgramShape& shape = cache.shape().ngram_layers.at(weights.layer);
  check_width(projected, shape.projected_width());
  check_streams(queries, projected.rows(), shape.width);
  check_streams(streams, projected.rows(), shape.width);
  const Table gated = gated_values(projected, queries, weights.key_norm);
  const Table inputs = normed_streams(gated, weights.conv_norm);
  const ConstFloats taps = values_of(weights.conv);
  add_scaled(streams.values, 1, gated.values);
  for (const StepSequence& sequence : step.sequences) {
    const Floats ring = cache.ngram_state(sequence.state_slot, weights.layer).inputs;
    const auto input = [&](int position) { return run(ring, position % ngram_ring_rows(shape), streams.width); };
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.position + i;
      std::ranges::copy(inputs.row(sequence.first_row + i), input(position).begin());
      for (int channel = 0; channel < streams.width; ++channel) {
        float sum = 0;
        for (int tap = 0; tap < kConvTaps; ++tap) {
          const int earlier = position - (kConvTaps - 1 - tap) * shape.order();
          if (earlier >= 0) sum += taps[channel * kConvTaps + tap] * input(earlier)[channel];
        }
        streams.row(sequence.first_row + i)[channel] += silu(sum);
      }
    }
  }
  return streams;
}

}  // namespace lockstep::reference
