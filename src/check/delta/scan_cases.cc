// The delta rule's bare recurrence, with a state that goes in and comes out: in FP32 on the host, and as a back end
// serves it.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "check/delta/delta.h"
#include "check/delta/exposed.h"

namespace lockstep::check {
namespace {

using oracle::HeadScan;
using oracle::HeadTokens;

constexpr int kSize = ExposedDelta::kHeadSize;
constexpr int kInOrder = 1;  // as a size of chunk
constexpr double kFloatLimit = 1e-5;
constexpr double kValueLimit = 1e-4;

enum class Inputs : uint8_t {
  kSmall,       // q, k and v within 0.1, g from -0.15 to -0.05, beta from 0.3 to 0.7
  kCorrelated,  // q and k of length 1, keys that are nearly one, v of order 1, hardly any decay, beta near 1
  kStrong,      // the same with keys apart and any beta; g reaches -20, in some channels and at some tokens
};

struct ScanCase {
  std::string name() const {
    const char* regime = inputs == Inputs::kSmall ? "small" : inputs == Inputs::kStrong ? "strong" : "correlated";
    return fmt::format("{}{}x{} {}", per_channel ? "KDA " : "", heads, kSize, regime);
  }

  Inputs inputs;
  bool per_channel;
  int heads;
  std::vector<int> lengths;
};

Table uniform_table(Random& random, int rows, int width, float low, float high) {
  Table table(0, width);
  table.values = random.uniform_vector(rows * width, low, high);
  return table;
}

// `common` is the share of each row that all have.
Table unit_rows(Random& random, int count, float common) {
  const Table shared = random.normal_table(1, kSize);
  Table rows = random.normal_table(count, kSize);
  for (int i = 0; i < count; ++i) {
    const std::span<float> row = rows.row(i);
    for (int j = 0; j < kSize; ++j) row[j] = (1 - common) * row[j] + common * shared.values[j];
    const float length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0F));
    for (float& value : row) value /= length;
  }
  return rows;
}

// Each channel has its own strongest decay, and the first has -20.
Table strong_decays(Random& random, int count, int width) {
  std::vector<float> strongest = random.uniform_vector(width, -12, 0);
  strongest[0] = 0;
  Table logs(count, width);
  for (size_t i = 0; i < logs.values.size(); ++i) {
    logs.values[i] = -20 * std::exp(strongest[i % width] + std::min(random.uniform(-10, 1), 0.0F));
  }
  return logs;
}

HeadTokens random_tokens(Random& random, const ScanCase& setup, int count) {
  const int decays = setup.per_channel ? kSize : 1;
  const auto uniform = [&](int width, float low, float high) { return uniform_table(random, count, width, low, high); };
  HeadTokens tokens;
  if (setup.inputs == Inputs::kSmall) {
    tokens = {uniform(kSize, -0.1F, 0.1F), uniform(kSize, -0.1F, 0.1F), uniform(kSize, -0.1F, 0.1F),
              uniform(decays, -0.15F, -0.05F), uniform(1, 0.3F, 0.7F)};
  } else if (setup.inputs == Inputs::kCorrelated) {
    tokens = {unit_rows(random, count, 0), unit_rows(random, count, 0.8F), random.normal_table(count, kSize),
              uniform(decays, -0.003F, -0.0001F), uniform(1, 0.9F, 0.999F)};
  } else {
    tokens = {unit_rows(random, count, 0), unit_rows(random, count, 0), random.normal_table(count, kSize),
              strong_decays(random, count, decays), uniform(1, 0.01F, 0.99F)};
  }
  for (float& value : tokens.queries.values) value /= std::sqrt(float{kSize});
  return tokens;
}

struct Problem {
  Problem(Random& random, const ScanCase& setup, int length) {
    const float bound = setup.inputs == Inputs::kSmall ? 0.1F : 1;
    for (int head = 0; head < setup.heads; ++head) {
      tokens.push_back(random_tokens(random, setup, length));
      states.push_back(uniform_table(random, kSize, kSize, -bound, bound));
    }
  }

  template <class Scan>
  std::vector<HeadScan> solve(Scan scan) const {
    std::vector<HeadScan> scans(tokens.size());
    parallel_for(std::ssize(tokens), [&](int64_t head) { scans[head] = scan(tokens[head], states[head]); });
    return scans;
  }

  std::vector<HeadTokens> tokens;
  std::vector<Table> states;
};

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

enum class ValueRule : uint8_t { kNone, kAbsolute, kRelative };

// A report's rows are heads.
void expect_scans(Tester& tester, const std::string& what, const std::vector<HeadScan>& got,
                  const std::vector<HeadScan>& expected, double limit, ValueRule rule) {
  for (const auto part : {&HeadScan::outputs, &HeadScan::state}) {
    const std::string name = fmt::format("reference, {}, {}", what, part == &HeadScan::state ? "state" : "outputs");
    ErrorComparison comparison(limit);
    double worst = 0;
    for (int head = 0; head < std::ssize(got); ++head) {
      comparison.add(head, (got[head].*part).values, (expected[head].*part).values);
      worst = std::max(worst, worst_error(got[head].*part, expected[head].*part, rule == ValueRule::kRelative));
    }
    tester.expect(name, comparison);
    if (rule != ValueRule::kNone && worst >= kValueLimit) {
      tester.report(name, fmt::format("a value is off by {:.1e}, limit {:.1e}", worst, kValueLimit));
    }
  }
}

void check_host_scans(Tester& tester, const ScanCase& setup) {
  for (const int length : setup.lengths) {
    const Problem problem(tester.random, setup, length);
    const std::vector<HeadScan> expected = problem.solve(oracle::scan_in_order<double>);
    for (const int chunk : {kInOrder, 16, 32, 64, 128}) {
      const std::vector<HeadScan> got = problem.solve([&](const HeadTokens& tokens, const Table& state) {
        return chunk == kInOrder ? oracle::scan_in_order<float>(tokens, state) : scan_in_chunks(tokens, state, chunk);
      });
      const std::string form = chunk == kInOrder ? "in order" : fmt::format("in chunks of {}", chunk);
      const ValueRule rule = chunk == kInOrder ? ValueRule::kAbsolute : ValueRule::kRelative;
      expect_scans(tester, fmt::format("T={} {}", length, form), got, expected, kFloatLimit,
                   setup.inputs == Inputs::kSmall ? rule : ValueRule::kNone);
    }
  }
}

void check_served_scan(Tester& tester, const ScanCase& setup) {
  const ExposedDelta layer(tester, setup.heads, setup.per_channel);
  // Only back ends that scan in FP32 are held to the bound for each value.
  const bool has_value_rule = setup.inputs == Inputs::kSmall && tester.precision.delta_rule <= kFloatLimit;
  for (const int length : setup.lengths) {
    const Problem problem(tester.random, setup, length);
    const ExposedDelta::Scans scans = layer.scan(problem.tokens, problem.states);
    expect_scans(tester, fmt::format("T={}", length), scans.served, scans.expected, tester.precision.delta_rule,
                 has_value_rule ? ValueRule::kAbsolute : ValueRule::kNone);
  }
}

}  // namespace

void add_delta_scan_cases(Cases& cases, bool is_full) {
  for (const bool per_channel : {false, true}) {
    for (const Inputs inputs : {Inputs::kSmall, Inputs::kCorrelated, Inputs::kStrong}) {
      const ScanCase setup{inputs, per_channel, is_full ? 32 : 1, {512, 13, 203}};
      cases.push_back(
          {"delta_rule host FP32 " + setup.name(), [=](Tester& tester) { check_host_scans(tester, setup); }});
      cases.push_back({"delta_rule served " + setup.name(), [=](Tester& tester) { check_served_scan(tester, setup); }});
    }
  }
}

}  // namespace lockstep::check
