// The delta rule in FP32 against the oracle: token by token, and in the chunked (WY) form. That form is the algebra of
// the CUDA kernels, without their FP16 operands.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/parallel.h"
#include "base/strings.h"
#include "check/delta/delta.h"

namespace lockstep::check {
namespace {

using oracle::HeadScan;

constexpr int kInOrder = 1;  // as a size of chunk
constexpr double kL2Limit = 1e-5;
constexpr double kValueLimit = 1e-4;

Table product(const Table& left, const Table& right) {
  Table result(left.rows(), right.width);
  for (int i = 0; i < left.rows(); ++i) {
    const std::span<float> sums = result.row(i);
    for (int k = 0; k < left.width; ++k) {
      const float factor = left.row(i)[k];
      if (factor == 0) continue;
      const std::span<const float> terms = right.row(k);
      for (size_t j = 0; j < sums.size(); ++j) sums[j] += factor * terms[j];
    }
  }
  return result;
}

Table transposed(const Table& table) {
  Table result(table.width, table.rows());
  for (int i = 0; i < table.rows(); ++i) {
    for (int j = 0; j < table.width; ++j) result.row(j)[i] = table.row(i)[j];
  }
  return result;
}

// `factors` has the table's shape, or one column.
Table scaled(Table table, const Table& factors) {
  for (int i = 0; i < table.rows(); ++i) {
    for (int j = 0; j < table.width; ++j) table.row(i)[j] *= factors.row(i)[factors.width == 1 ? 0 : j];
  }
  return table;
}

Table plus(Table left, float factor, const Table& right) {
  for (size_t i = 0; i < left.values.size(); ++i) left.values[i] += factor * right.values[i];
  return left;
}

// Rows past the end are zeros: tokens that neither write nor decay.
Table rows_of(const Table& table, int first, int count) {
  Table result(count, table.width);
  for (int i = 0; i < std::min(count, table.rows() - first); ++i) {
    std::ranges::copy(table.row(first + i), result.row(i).begin());
  }
  return result;
}

// Whether j lies in an even block of `size` tokens, and i in the next one.
bool is_across(int i, int j, int size) { return i > j && (i ^ j) / size == 1; }

// The products of decays within each token's block, which starts as the token alone.
struct Spans {
  explicit Spans(const Table& decays) : from_start(decays), to_end(decays.rows(), decays.width, 1) {}

  Table whole() const { return scaled(from_start, to_end); }

  void join(int size) {
    const Table halves = whole();
    for (int i = 0; i < halves.rows(); ++i) {
      Table& growing = (i & size) != 0 ? from_start : to_end;
      for (int channel = 0; channel < halves.width; ++channel) growing.row(i)[channel] *= halves.row(i ^ size)[channel];
    }
  }

  Table from_start;
  Table to_end;
};

// [left_i D(j, i) k_j] for j <= i, where a number D multiplies the finished sum.
Table head_products(const Table& left, const Table& keys, const Table& decays) {
  Table products = product(left, transposed(keys));
  for (int j = 0; j < keys.rows(); ++j) {
    float between = 1;
    for (int i = 0; i < keys.rows(); ++i) {
      if (i > j) between *= decays.values[i];
      products.row(i)[j] *= i >= j ? between : 0;
    }
  }
  return products;
}

// The same where D is split between the two tokens, at the edge of the largest blocks that part them.
Table channel_products(const Table& left, const Table& keys, const Table& decays) {
  const auto dot = [](std::span<const float> a, std::span<const float> b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F);
  };
  const int count = keys.rows();
  Table products(count, count);
  for (int i = 0; i < count; ++i) products.row(i)[i] = dot(left.row(i), keys.row(i));
  Spans spans(decays);
  for (int size = 1; size < count; size *= 2) {
    const Table later = scaled(left, spans.from_start);
    const Table earlier = scaled(keys, spans.to_end);
    for (int i = 0; i < count; ++i) {
      for (int j = 0; j < i; ++j) {
        if (is_across(i, j, size)) products.row(i)[j] = dot(later.row(i), earlier.row(j));
      }
    }
    spans.join(size);
  }
  return products;
}

// (I + the part of `lower` below its diagonal)^-1, grown from blocks of 1 to the whole.
Table unit_inverse(const Table& lower) {
  const int count = lower.rows();
  Table inverse(count, count);
  for (int i = 0; i < count; ++i) inverse.row(i)[i] = 1;
  for (int size = 1; size < count; size *= 2) {
    Table across(count, count);
    for (int i = 0; i < count; ++i) {
      for (int j = 0; j < i; ++j) across.row(i)[j] = is_across(i, j, size) ? lower.row(i)[j] : 0;
    }
    inverse = plus(inverse, -1, product(product(inverse, across), inverse));
  }
  return inverse;
}

// Returns the chunk's outputs.
Table advance(const oracle::HeadTokens& chunk, Table& state) {
  Table decays = chunk.log_decays;
  for (float& decay : decays.values) decay = std::exp(decay);
  const auto products = chunk.has_channel_decay() ? channel_products : head_products;
  const Table mix = products(chunk.queries, chunk.keys, decays);
  const Table inverse = unit_inverse(scaled(products(chunk.keys, chunk.keys, decays), chunk.betas));
  Spans spans(decays);
  for (int size = 1; size < chunk.count(); size *= 2) spans.join(size);

  const auto recall = [&](const Table& rows) { return product(scaled(rows, spans.from_start), state); };
  const Table updates = product(inverse, scaled(plus(chunk.values, -1, recall(chunk.keys)), chunk.betas));
  Table outputs = plus(recall(chunk.queries), 1, product(mix, updates));
  const Table totals = spans.whole();
  Table whole(state.rows(), 1);
  for (int key = 0; key < state.rows(); ++key) whole.values[key] = totals.row(0)[key % decays.width];
  state = plus(scaled(state, whole), 1, product(transposed(scaled(chunk.keys, spans.to_end)), updates));
  return outputs;
}

// `chunk_tokens` is a power of two.
oracle::HeadScan scan_in_chunks(const oracle::HeadTokens& tokens, const Table& state, int chunk_tokens) {
  oracle::HeadScan scan{{0, state.width}, state};
  for (int first = 0; first < tokens.count(); first += chunk_tokens) {
    const auto part = [&](const Table& table) { return rows_of(table, first, chunk_tokens); };
    const Table outputs = advance(
        {part(tokens.queries), part(tokens.keys), part(tokens.values), part(tokens.log_decays), part(tokens.betas)},
        scan.state);
    for (int i = 0; i < std::min(chunk_tokens, tokens.count() - first); ++i) scan.outputs.append(outputs.row(i));
  }
  return scan;
}

std::vector<HeadScan> solve(const ScanProblem& problem, const auto& scan) {
  std::vector<HeadScan> scans(problem.tokens.size());
  parallel_for(std::ssize(scans),
               [&](int64_t head) { scans[head] = scan(problem.tokens[head], problem.states[head]); });
  return scans;
}

// The largest error of a value. A relative one is over the larger of the two values and 1e-3.
double worst_error(const Table& got, const Table& expected, bool is_relative) {
  double worst = 0;
  for (size_t i = 0; i < got.values.size(); ++i) {
    const double a = got.values[i];
    const double b = expected.values[i];
    worst = std::max(worst, std::abs(a - b) / (is_relative ? std::max({std::abs(a), std::abs(b), 1e-3}) : 1));
  }
  return worst;
}

class DeltaRuleInFp32 : public testing::TestWithParam<std::tuple<ScanInputs, bool, int>> {};

ScanCase case_of(const DeltaRuleInFp32::ParamType& parameter) {
  const auto [inputs, per_channel, heads] = parameter;
  return {inputs, per_channel, heads};
}

TEST_P(DeltaRuleInFp32, MatchesTheOracleInOrderAndInChunks) {
  const ScanCase setup = case_of(GetParam());
  uint64_t seed = 0;
  for (const unsigned char letter : "delta_rule host FP32 " + setup.name()) seed = seed * 131 + letter;
  Random random(seed);
  for (const int length : kScanLengths) {
    const ScanProblem problem(random, setup, length);
    const std::vector<HeadScan> expected = solve(problem, oracle::scan_in_order<double>);
    for (const int chunk : {kInOrder, 16, 32, 64, 128}) {
      const std::vector<HeadScan> got = solve(problem, [&](const oracle::HeadTokens& tokens, const Table& state) {
        return chunk == kInOrder ? oracle::scan_in_order<float>(tokens, state) : scan_in_chunks(tokens, state, chunk);
      });
      for (const auto part : {&HeadScan::outputs, &HeadScan::state}) {
        SCOPED_TRACE(
            fmt::format("T={}, chunks of {}, {}", length, chunk, part == &HeadScan::state ? "state" : "outputs"));
        ErrorComparison comparison(kL2Limit);
        double worst = 0;
        for (int head = 0; head < setup.heads; ++head) {
          comparison.add(head, (got[head].*part).values, (expected[head].*part).values);
          worst = std::max(worst, worst_error(got[head].*part, expected[head].*part, chunk != kInOrder));
        }
        EXPECT_TRUE(comparison.passes()) << comparison.describe();
        if (setup.inputs == ScanInputs::kSmall) {
          EXPECT_LT(worst, kValueLimit);
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Check, DeltaRuleInFp32,
                         testing::Combine(testing::Values(ScanInputs::kSmall, ScanInputs::kCorrelated,
                                                          ScanInputs::kStrong),
                                          testing::Bool(), testing::Values(1, 32)),
                         [](const auto& info) { return replace_all(case_of(info.param).name(), " ", "_"); });

}  // namespace
}  // namespace lockstep::check
