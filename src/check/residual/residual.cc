#include "check/residual/residual.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep::check::oracle {
namespace {

using Square = std::array<std::array<double, kStreams>, kStreams>;

Square divide_rows(Square square, double epsilon) {
  for (auto& row : square) {
    double sum = epsilon;
    for (const double entry : row) sum += entry;
    for (double& entry : row) entry /= sum;
  }
  return square;
}

Square transposed(const Square& square) {
  Square result{};
  for (int i = 0; i < kStreams * kStreams; ++i) result[i % kStreams][i / kStreams] = square[i / kStreams][i % kStreams];
  return result;
}

Square balanced(Square square, double epsilon, int rounds) {
  for (auto& row : square) {
    for (double& entry : row) entry = std::exp(entry);
  }
  square = divide_rows(square, 0);
  for (auto& row : square) {
    for (double& entry : row) entry += epsilon;
  }
  for (int round = 0; round < rounds; ++round) {
    if (round > 0) square = divide_rows(square, epsilon);
    square = transposed(divide_rows(transposed(square), epsilon));
  }
  return square;
}

}  // namespace

Table scale(Table rows, double factor) {
  for (float& value : rows.values) value = static_cast<float>(value * factor);
  return rows;
}

Table soft_cap(Table rows, double cap) {
  for (float& value : rows.values) value = static_cast<float>(cap * std::tanh(value / cap));
  return rows;
}

Table mixing(const Table& logits, const Table& streams, const MixingWeights& weights, std::span<const float> base) {
  Table result(logits.rows(), kMixingWidth);
  for (int token = 0; token < logits.rows(); ++token) {
    const Doubles values = widen(streams.row(token));
    const double rms = std::sqrt(dot(values, values) / streams.width + weights.norm_epsilon);
    const auto term = [&](int part, int i) {
      const int at = part * kStreams + i;
      return logits.row(token)[at] / rms * weights.scales.at(part) + base[at];
    };
    const std::span<float> out = result.row(token);
    for (int i = 0; i < kStreams; ++i) {
      out[i] = static_cast<float>(sigmoid(term(0, i)) + weights.epsilon);
      out[kStreams + i] = static_cast<float>(2 * sigmoid(term(1, i)));
    }
    Square square{};
    for (int i = 0; i < kStreams * kStreams; ++i) square[i / kStreams][i % kStreams] = term(2, i);
    square = balanced(square, weights.epsilon, weights.rounds);
    for (int i = 0; i < kStreams * kStreams; ++i) {
      out[2 * kStreams + i] = static_cast<float>(square[i / kStreams][i % kStreams]);
    }
  }
  return result;
}

Table gather_streams(const Table& streams, const Table* mixing) {
  Table out(streams.rows(), streams.width / kStreams);
  for (int token = 0; token < out.rows(); ++token) {
    for (int column = 0; column < out.width; ++column) {
      double sum = 0;
      for (int i = 0; i < kStreams; ++i) {
        sum +=
            (mixing != nullptr ? mixing->row(token)[i] : 1.0 / kStreams) * streams.row(token)[i * out.width + column];
      }
      out.row(token)[column] = static_cast<float>(sum);
    }
  }
  return out;
}

Table scatter_streams(const Table& branch, const Table* mixing, const Table& streams) {
  Table out(0, kStreams * branch.width);
  for (int token = 0; token < branch.rows(); ++token) {
    for (int to = 0; to < kStreams; ++to) {
      for (int column = 0; column < branch.width; ++column) {
        double sum = branch.row(token)[column];
        if (mixing != nullptr) sum *= mixing->row(token)[kStreams + to];
        for (int from = 0; mixing != nullptr && from < kStreams; ++from) {
          const double share = mixing->row(token)[2 * kStreams + from * kStreams + to];
          sum += share * streams.row(token)[from * branch.width + column];
        }
        out.values.push_back(static_cast<float>(sum));
      }
    }
  }
  return out;
}

}  // namespace lockstep::check::oracle
