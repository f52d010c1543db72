#pragma once

// The gated delta rule token by token, with one decay for each head or for each key channel.

#include <array>
#include <string>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {
namespace oracle {

struct DeltaLayer {
  DeltaShape shape;
  std::vector<float> conv;
  std::vector<float> decay_rate;
  std::vector<float> decay_bias;
  std::vector<float> output_norm;
  float epsilon = 0;
};

// What one head's recurrence reads, a row for each token. The queries are already scaled.
struct HeadTokens {
  int count() const { return keys.rows(); }
  bool has_channel_decay() const { return log_decays.width > 1; }

  Table queries;
  Table keys;
  Table values;
  Table log_decays;  // one column, or one for each key channel
  Table betas;
};

struct HeadScan {
  Table outputs;
  Table state;  // [key, value]
};

// S = exp(g) S;  S += k (beta (v - S^T k))^T;  o = S^T q. With double this is the oracle.
template <class Real>
HeadScan scan_in_order(const HeadTokens& tokens, const Table& state);

// The columns of a layer's inputs: a projected row and then, for KDA, its gates.
struct DeltaLayout {
  explicit DeltaLayout(const DeltaShape& shape);

  int decays;  // how many a, and biases, there are
  int first_z;
  int first_a;
  int first_b;
  int width;
};

// These two start from position 0.
HeadTokens head_tokens(const Table& inputs, const DeltaLayer& layer, int head);
Table delta_layer(const Table& inputs, const DeltaLayer& layer);

}  // namespace oracle

// A random layer, on the host and on a back end.
// The log of the decay is rate * softplus(a + bias), with rates from -`highest_rate` to a third of that.
struct TestDelta {
  TestDelta(Backend& backend, Random& random, const DeltaShape& shape, float highest_rate, int layer);
  TestDelta(Backend& backend, oracle::DeltaLayer given, int layer);

  oracle::DeltaLayer host;
  Vectors vectors;
  DeltaWeights weights;
};

inline constexpr int kScanHeadSize = 128;
inline constexpr std::array kScanLengths = {512, 13, 203};

enum class ScanInputs : uint8_t {
  kSmall,       // q, k and v within 0.1, g from -0.15 to -0.05, beta from 0.3 to 0.7
  kCorrelated,  // q and k of length 1, keys that are nearly one, v of order 1, hardly any decay, beta near 1
  kStrong,      // the same with keys apart and any beta; g reaches -20, in some channels and at some tokens
};

struct ScanCase {
  std::string name() const;

  ScanInputs inputs;
  bool per_channel;
  int heads;
};

// Random inputs of the bare recurrence: each head's tokens, and the state that it starts from.
struct ScanProblem {
  ScanProblem(Random& random, const ScanCase& setup, int length);

  std::vector<oracle::HeadTokens> tokens;
  std::vector<Table> states;
};

}  // namespace lockstep::check
