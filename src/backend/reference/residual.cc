#include <cmath>

#include "backend/reference/layers.h"

namespace lockstep::reference {
namespace {

// Divides each line of a square matrix by its sum. A line's entries are `along` apart, and lines `across`.
void balance(Floats matrix, int along, int across, float epsilon) {
  for (int line = 0; line < kStreams; ++line) {
    float sum = 0;
    for (int i = 0; i < kStreams; ++i) sum += matrix[line * across + i * along];
    for (int i = 0; i < kStreams; ++i) matrix[line * across + i * along] /= sum + epsilon;
  }
}

void check_mixing(const Table* mixing, const Table& streams) {
  if (streams.width % kStreams != 0) fail("rows of {} values cannot hold {} streams", streams.width, kStreams);
  if (mixing == nullptr) return;
  check_width(*mixing, kMixingWidth);
  if (mixing->rows() != streams.rows()) fail("{} mixings cannot serve {} rows", mixing->rows(), streams.rows());
}

}  // namespace

Table mixing_from(const Table& logits, const Table& streams, const MixingWeights& weights) {
  check_mixing(&logits, streams);
  const ConstFloats base = values_of(weights.base);
  if (base.size() != kMixingWidth) fail("a mixing needs {} bases, not {}", kMixingWidth, base.size());
  Table mixing = logits;
  for (int token = 0; token < mixing.rows(); ++token) {
    const ConstFloats values = streams.row(token);
    const float scale = 1 / std::sqrt(dot(values, values) / static_cast<float>(values.size()) + weights.norm_epsilon);
    const Floats row = mixing.row(token);
    for (int i = 0; i < kMixingWidth; ++i)
      row[i] = row[i] * scale * weights.scales[std::min(i / kStreams, 2)] + base[i];
    for (float& read : run(row, 0, kStreams)) read = sigmoid(read) + weights.epsilon;
    for (float& write : run(row, 1, kStreams)) write = 2 * sigmoid(write);
    const Floats matrix = row.subspan(size_t{2} * kStreams);
    for (int i = 0; i < kStreams; ++i) softmax(run(matrix, i, kStreams));
    for (float& entry : matrix) entry += weights.epsilon;
    for (int round = 0; round < weights.rounds; ++round) {
      if (round > 0) balance(matrix, 1, kStreams, weights.epsilon);
      balance(matrix, kStreams, 1, weights.epsilon);
    }
  }
  return mixing;
}

Table read_streams(const Table& streams, const Table* mixing) {
  check_mixing(mixing, streams);
  Table sum(streams.rows(), streams.width / kStreams);
  for (int token = 0; token < sum.rows(); ++token) {
    for (int i = 0; i < kStreams; ++i) {
      const float read = mixing != nullptr ? mixing->row(token)[i] : 1.0F / kStreams;
      add_scaled(sum.row(token), read, run(streams.row(token), i, sum.width));
    }
  }
  return sum;
}

Table write_streams(const Table& branch, const Table* mixing, const Table& streams) {
  const int width = branch.width;
  Table result(branch.rows(), kStreams * width);
  check_width(streams, result.width);
  check_mixing(mixing, streams);
  check_mixing(mixing, result);
  for (int token = 0; token < result.rows(); ++token) {
    for (int j = 0; j < kStreams; ++j) {
      const Floats stream = run(result.row(token), j, width);
      add_scaled(stream, mixing != nullptr ? mixing->row(token)[kStreams + j] : 1, branch.row(token));
      for (int i = 0; mixing != nullptr && i < kStreams; ++i) {
        add_scaled(stream, mixing->row(token)[(2 + i) * kStreams + j], run(streams.row(token), i, width));
      }
    }
  }
  return result;
}

}  // namespace lockstep::reference
