#include "backend/cpu/residual/hyper_connections.h"

#include <algorithm>

#include "backend/cpu/simd/scalar_math.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kWritesAt = kStreams;
constexpr int64_t kMatrixAt = kWritesAt + kStreams;

// Divides each line of a square matrix by its sum. A line's entries are `along` apart, and lines `across`.
void balance(float* matrix, int64_t along, int64_t across, float epsilon) {
  for (int64_t line = 0; line < kStreams; ++line) {
    float sum = 0;
    for (int64_t i = 0; i < kStreams; ++i) sum += matrix[line * across + i * along];
    for (int64_t i = 0; i < kStreams; ++i) matrix[line * across + i * along] /= sum + epsilon;
  }
}

}  // namespace

void scale_values(float factor, float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

StreamGatherer::StreamGatherer(const Kernels& kernels, const MixingWeights* weights, int64_t width)
    : kernels_(kernels),
      weights_(weights),
      base_(weights == nullptr ? nullptr : CpuVector::values(weights->base, kMixingWidth, "a mixing's base")),
      width_(width) {}

void StreamGatherer::finish_mixing(const float* streams, float* mixing) const {
  const float epsilon = weights_->epsilon;
  const float factor = inverse_rms(kernels_, streams, kStreams * width_, weights_->norm_epsilon);
  for (int i = 0; i < kMixingWidth; ++i) {
    mixing[i] = mixing[i] * factor * weights_->scales[std::min(i / kStreams, 2)] + base_[i];
  }
  float* matrix = mixing + kMatrixAt;
  for (int64_t i = 0; i < kStreams; ++i) {
    mixing[i] = sigmoid(mixing[i]) + epsilon;
    mixing[kWritesAt + i] = 2 * sigmoid(mixing[kWritesAt + i]);
    const std::span row(matrix + i * kStreams, kStreams);
    softmax(row);
    for (float& entry : row) entry += epsilon;
  }
  for (int round = 0; round < weights_->rounds; ++round) {
    if (round > 0) balance(matrix, 1, kStreams, epsilon);
    balance(matrix, kStreams, 1, epsilon);
  }
}

void StreamGatherer::apply(const float* streams, float* mixing, float* residual) const {
  std::array<float, kStreams> reads;
  reads.fill(1.0F / kStreams);
  if (weights_ != nullptr) {
    finish_mixing(streams, mixing);
    std::copy_n(mixing, kStreams, reads.begin());
  }
  for (int64_t column = 0; column < width_; ++column) {
    float sum = 0;
    for (int64_t i = 0; i < kStreams; ++i) sum += reads[i] * streams[i * width_ + column];
    residual[column] = sum;
  }
}

void scatter_to_streams(const float* branch, const float* mixing, int64_t width, float* streams) {
  if (mixing == nullptr) {
    for (int64_t j = 0; j < kStreams; ++j) std::copy_n(branch, width, streams + j * width);
    return;
  }
  // Copies cannot overlap the streams, which lets the sums be vectorised.
  constexpr int64_t kRun = 256;
  std::array<std::array<float, kRun>, kStreams> before;
  std::array<float, kMixingWidth> shares;
  std::copy_n(mixing, kMixingWidth, shares.begin());
  for (int64_t first = 0; first < width; first += kRun) {
    const int64_t count = std::min(kRun, width - first);
    for (int64_t i = 0; i < kStreams; ++i) std::copy_n(streams + i * width + first, count, before[i].begin());
    for (int64_t j = 0; j < kStreams; ++j) {
      for (int64_t column = 0; column < count; ++column) {
        float sum = shares[kWritesAt + j] * branch[first + column];
        for (int64_t i = 0; i < kStreams; ++i) sum += shares[kMatrixAt + i * kStreams + j] * before[i][column];
        streams[j * width + first + column] = sum;
      }
    }
  }
}

}  // namespace lockstep::cpu
