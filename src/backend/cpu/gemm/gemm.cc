#include "backend/cpu/gemm/gemm.h"

#include <algorithm>

namespace lockstep::cpu {
namespace {

constexpr int64_t kMaxRunTokens = 120;
constexpr int64_t kRunMultiple = 24;  // of every kernel's tile
// A run of activations is read once for every panel, so it should stay in the second cache.
constexpr int64_t kRunBytes = int64_t{512} << 10;

int64_t run_tokens(const Product& product) {
  const PackedMatrix& matrix = *product.matrix;
  const int64_t token_bytes = matrix.is_quantized() ? ceil_div(matrix.cols(), kBlockCols) * sizeof(ActivationBlock)
                                                    : matrix.cols() * sizeof(float);
  const int64_t longest = std::clamp(kRunBytes / token_bytes, 2 * kRunMultiple, kMaxRunTokens);
  const int64_t tokens = product.out.count;
  if (tokens <= longest) return std::max<int64_t>(tokens, 1);
  return round_up(ceil_div(tokens, ceil_div(tokens, longest)), kRunMultiple);
}

bool needs_blocks(const Product& product) {
  return product.matrix->is_quantized() || (product.up != nullptr && product.up->is_quantized());
}

}  // namespace

int64_t Multiplier::scratch_bytes(int64_t tokens, int64_t width) {
  return (tokens | 1) * ceil_div(width, kBlockCols) * int64_t{sizeof(ActivationBlock)};
}

Operand Multiplier::prepare(const FloatRows& in, bool quantize) {
  Operand operand{.floats = in.data, .float_stride = in.stride, .tokens = in.count};
  if (!quantize) return operand;
  const int64_t stride = in.count | 1;  // odd, to spread over the cache's sets
  auto* blocks = blocks_.get<ActivationBlock>(stride * ceil_div(in.width, kBlockCols));
  processor_.pool.for_each(in.count, row_grain(in.width), [&](int64_t token, int) {
    processor_.kernels.quantize_row(in.row(token), in.width, blocks + token, stride);
  });
  operand.blocks = blocks;
  operand.block_stride = stride;
  return operand;
}

void Multiplier::run(const FloatRows& in, std::span<const Product> products) {
  const Operand operand = prepare(in, std::any_of(products.begin(), products.end(), needs_blocks));
  first_items_.assign(1, 0);
  for (const Product& product : products) {
    first_items_.push_back(first_items_.back() +
                           ceil_div(product.out.count, run_tokens(product)) * product.matrix->panels());
  }
  processor_.pool.for_each(first_items_.back(), 1, [&](int64_t item, int) {
    const auto first_item = std::upper_bound(first_items_.begin(), first_items_.end(), item) - 1;
    const Product& product = products[first_item - first_items_.begin()];
    const int64_t panels = product.matrix->panels();
    const int64_t run = run_tokens(product);
    const int64_t first = (item - *first_item) / panels * run;
    Operand tokens = operand.slice(product.first_token + first, std::min(run, product.out.count - first));
    tokens.floats += product.first_column;
    run_panel(product, tokens, first, (item - *first_item) % panels);
  });
}

void Multiplier::run_panel(const Product& product, const Operand& in, int64_t first_token, int64_t panel) const {
  const Kernels& kernels = processor_.kernels;
  using Sums = std::array<float, kMaxRunTokens * kPanelRows>;
  const auto multiply = [&](const PackedMatrix& matrix, Sums& sums, PanelOutput output) {
    kernels.multiply(matrix.format(), matrix.panel(panel), in, sums.data());
    output.scales = matrix.row_scales(panel);
    output.bias = matrix.bias(panel);
    kernels.finish_panel(sums.data(), in.tokens, output);
  };
  float* out = product.out.row(first_token) + panel * kPanelRows;
  const int64_t rows = std::min(kPanelRows, product.matrix->rows() - panel * kPanelRows);
  alignas(kCacheLine) Sums sums;
  if (product.up == nullptr) {
    return multiply(*product.matrix, sums,
                    {.out = out, .stride = product.out.stride, .rows = rows, .accumulate = product.accumulate});
  }
  alignas(kCacheLine) Sums ups;
  multiply(*product.matrix, sums, {.out = sums.data(), .stride = kPanelRows, .rows = kPanelRows});
  multiply(*product.up, ups, {.out = ups.data(), .stride = kPanelRows, .rows = kPanelRows});
  for (int64_t token = 0; token < in.tokens; ++token) {
    kernels.gate(product.gating, &sums[token * kPanelRows], &ups[token * kPanelRows], out + token * product.out.stride,
                 rows);
  }
}

}  // namespace lockstep::cpu
