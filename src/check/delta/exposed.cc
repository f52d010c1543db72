#include "check/delta/exposed.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

using oracle::HeadTokens;

constexpr int kSize = ExposedDelta::kHeadSize;
constexpr float kSaturated = 32;  // its sigmoid is 1, and that of its negative as good as 0
constexpr float kHugeRms = 0x1p20F;
const float kQueryScale = 1 / std::sqrt(float{kSize});

float before_silu(float wanted) {
  constexpr float kLowest = -0.27F;
  const float y = wanted < kLowest ? -wanted : wanted;
  float x = y + std::min(y, 0.28F);
  for (int round = 0; round < 4; ++round) {
    const float sigmoid = 1 / (1 + std::exp(-x));
    x -= (x * sigmoid - y) / (sigmoid * (1 + x * (1 - sigmoid)));
  }
  return x;
}

// The layer divides by sqrt(length^2 + 1e-6), so tiny inputs give rows shorter than 1.
void encode_direction(std::span<const float> wanted, float scale, std::span<float> inputs) {
  const float square = std::inner_product(wanted.begin(), wanted.end(), wanted.begin(), 0.0F) * scale * scale;
  const float factor = scale * 1e-3F / std::sqrt(std::max(1 - square, 1e-4F));
  for (int i = 0; i < kSize; ++i) inputs[i] = before_silu(wanted[i] * factor);
}

// Token i has the i-th unit vector as its query and its key, and nothing decays.
HeadTokens row_by_row(const Table& values, float beta, int decays) {
  HeadTokens tokens{{kSize, kSize}, {kSize, kSize}, values, {kSize, decays}, {kSize, 1, beta}};
  for (int i = 0; i < kSize; ++i) {
    tokens.queries.row(i)[i] = kQueryScale;
    tokens.keys.row(i)[i] = 1;
  }
  return tokens;
}

}  // namespace

ExposedDelta::ExposedDelta(Tester& tester, int heads, bool per_channel) : tester_(tester) {
  const DeltaShape shape{heads, heads, kSize, false, per_channel ? kSize : 0};
  host_ = {shape,
           std::vector<float>(size_t{kConvTaps} * shape.conv_width()),
           std::vector<float>(heads, -1),
           std::vector<float>(per_channel ? shape.output_width() : heads),
           std::vector<float>(kSize, per_channel ? kHugeRms : kHugeRms / kSaturated),
           kHugeRms * kHugeRms};
  for (size_t tap = kConvTaps - 1; tap < host_.conv.size(); tap += kConvTaps) host_.conv[tap] = 1;
  const auto upload = [&](const std::vector<float>& values) { return vectors_.add(tester.backend, values); };
  weights_ = {0,
              upload(host_.conv),
              upload(host_.decay_rate),
              upload(host_.decay_bias),
              {upload(host_.output_norm), host_.epsilon}};
}

Table ExposedDelta::encode(const std::vector<HeadTokens>& tokens) const {
  const DeltaShape& shape = host_.shape;
  const oracle::DeltaLayout columns(shape);
  const auto bounded = [](float x) { return std::clamp(x, -kSaturated, kSaturated); };
  Table inputs(tokens[0].count(), columns.width, kSaturated);
  parallel_for(inputs.rows(), [&](int64_t task) {
    const int token = static_cast<int>(task);
    const std::span<float> row = inputs.row(token);
    for (int head = 0; head < shape.value_heads; ++head) {
      const HeadTokens& wanted = tokens[head];
      const auto part = [&](int index) {
        return row.subspan(size_t{kSize} * (index * shape.value_heads + head), kSize);
      };
      encode_direction(wanted.queries.row(token), 1 / kQueryScale, part(0));
      encode_direction(wanted.keys.row(token), 1, part(1));
      std::ranges::transform(wanted.values.row(token), part(2).begin(), before_silu);
      std::ranges::transform(wanted.log_decays.row(token), &row[columns.first_a + head * wanted.log_decays.width],
                             [&](float g) { return bounded(std::log(std::expm1(std::abs(g)))); });
      const float beta = wanted.betas.values[token];
      row[columns.first_b + head] = bounded(std::log(beta / (1 - beta)));
    }
    for (float& value : row) value = round_to_bf16(value);
  });
  return inputs;
}

Table ExposedDelta::serve(const Table& inputs, int position, Cache& cache) const {
  const DeltaShape& shape = host_.shape;
  const int width = shape.projected_width();
  const auto rows = [&](int first, int count) {
    return tester_.rows_from(RowsKind::kActivation, inputs.columns(first, count));
  };
  const auto projected = rows(0, width);
  const auto gates = shape.has_channel_decay() ? rows(width, inputs.width - width) : nullptr;
  const auto out = tester_.backend.make_rows(RowsKind::kActivation, inputs.rows(), shape.output_width());
  tester_.poison(*out, inputs.rows());
  Step step = plain_step(inputs.rows());
  step.sequences[0].position = position;
  tester_.run(step, [&](Operations& ops) {
    if (gates != nullptr) return ops.channel_delta_rule(*projected, *gates, weights_, cache, *out);
    ops.delta_rule(*projected, weights_, cache, *out);
  });
  return tester_.read(*out, inputs.rows());
}

ExposedDelta::Scans ExposedDelta::scan(const std::vector<HeadTokens>& tokens, const std::vector<Table>& states) const {
  std::vector<HeadTokens> writing;
  std::vector<HeadTokens> reading;
  for (const Table& state : states) {
    writing.push_back(row_by_row(state, 1, tokens[0].log_decays.width));
    reading.push_back(row_by_row({kSize, kSize}, 0, tokens[0].log_decays.width));
  }
  const std::vector<Table> inputs = {encode(writing), encode(tokens), encode(reading)};
  const auto cache = tester_.backend.make_cache({.delta_layers = {host_.shape}}, {.slots = 1});
  serve(inputs[0], 0, *cache);
  const Table outputs = serve(inputs[1], kSize, *cache);
  const Table read_out = serve(inputs[2], kSize + outputs.rows(), *cache);

  Scans scans{std::vector<oracle::HeadScan>(tokens.size()), std::vector<oracle::HeadScan>(tokens.size())};
  parallel_for(std::ssize(tokens), [&](int64_t task) {
    const int head = static_cast<int>(task);
    const auto met = [&](int step) { return oracle::head_tokens(inputs[step], host_, head); };
    const Table written = oracle::scan_in_order<double>(met(0), {kSize, kSize}).state;
    scans.expected[head] = oracle::scan_in_order<double>(met(1), written);
    scans.served[head] = {outputs.columns(head * kSize, kSize), read_out.columns(head * kSize, kSize)};
    const float query = met(2).queries.values[0];
    for (float& value : scans.served[head].state.values) value /= query;
  });
  return scans;
}

}  // namespace lockstep::check
