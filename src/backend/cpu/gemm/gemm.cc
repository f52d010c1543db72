#include "backend/cpu/gemm/gemm.h"

#include <algorithm>
#include <utility>

namespace lockstep::cpu {
namespace {

constexpr int64_t kMaxRunTokens = 120;
constexpr int64_t kRunMultiple = 24;  // of every kernel's tile
// A run of activations is read once for every panel, so it should stay in the L2 cache.
constexpr int64_t kRunBytes = int64_t{512} << 10;
// For each thread: more than it can read between two loops, and well within its L2 cache.
constexpr size_t kReadAheadBytes = size_t{256} << 10;

int64_t run_tokens(const Gemm& gemm) {
  const PackedMatrix& matrix = *gemm.matrix;
  const int64_t token_bytes = matrix.is_quantized() ? ceil_div(matrix.cols(), kBlockCols) * sizeof(ActivationBlock)
                                                    : matrix.cols() * sizeof(float);
  const int64_t longest = std::clamp(kRunBytes / token_bytes, 2 * kRunMultiple, kMaxRunTokens);
  const int64_t tokens = gemm.out.count;
  if (tokens <= longest) return std::max<int64_t>(tokens, 1);
  return round_up(ceil_div(tokens, ceil_div(tokens, longest)), kRunMultiple);
}

bool needs_blocks(const Gemm& gemm) {
  return gemm.matrix->is_quantized() || (gemm.up != nullptr && gemm.up->is_quantized());
}

bool is_reordered(const Gemm& gemm) {
  return !gemm.matrix->column_order().empty() || (gemm.up != nullptr && !gemm.up->column_order().empty());
}

// With few tokens, a GEMM's items are its panels.
ReadAhead first_panels(std::span<const Gemm> gemms, const ThreadPool& pool) {
  int64_t items = 0;
  for (const Gemm& gemm : gemms) items += gemm.matrix->panels();
  ReadAhead memory(pool.threads());
  for (int thread = 0; thread < pool.threads(); ++thread) {
    size_t room = kReadAheadBytes;
    for (int64_t item = pool.first_item(items, thread); room > 0 && item < pool.first_item(items, thread + 1); ++item) {
      int64_t panel = item;
      const Gemm* gemm = gemms.data();
      for (; panel >= gemm->matrix->panels(); ++gemm) panel -= gemm->matrix->panels();
      for (const PackedMatrix* matrix : {gemm->matrix, gemm->up}) {
        if (matrix == nullptr) continue;
        const size_t bytes = std::min<size_t>(matrix->panel(panel + 1) - matrix->panel(panel), room);
        memory[thread].emplace_back(matrix->panel(panel), bytes);
        room -= bytes;
      }
    }
  }
  return memory;
}

}  // namespace

std::vector<Gemm> side_by_side(std::span<const PackedMatrix> matrices, FloatRows out, bool accumulate) {
  std::vector<Gemm> gemms;
  gemms.reserve(matrices.size());
  for (const PackedMatrix& matrix : matrices) {
    gemms.push_back({.matrix = &matrix, .out = out, .accumulate = accumulate});
    out.data += matrix.rows();
  }
  return gemms;
}

int64_t GemmRunner::scratch_bytes(int64_t tokens, int64_t width) {
  return (tokens | 1) * ceil_div(width, kBlockCols) * int64_t{sizeof(ActivationBlock)};
}

Operand GemmRunner::prepare(const FloatRows& in, bool quantize, std::span<const int32_t> column_order,
                            Scratch& scratch) const {
  Operand operand{.floats = in.data, .float_stride = in.stride, .tokens = in.count};
  if (!quantize) return operand;
  const int64_t stride = in.count | 1;  // odd, to spread over the cache's sets
  auto* blocks = scratch.get<ActivationBlock>(stride * ceil_div(in.width, kBlockCols));
  processor_.pool.for_each(in.count, row_grain(in.width), [&](int64_t token, int) {
    std::vector<float> gathered(column_order.size());
    std::ranges::transform(column_order, gathered.begin(), [&](int32_t column) { return in.row(token)[column]; });
    processor_.kernels.quantize_row(gathered.empty() ? in.row(token) : gathered.data(), in.width, blocks + token,
                                    stride);
  });
  operand.blocks = blocks;
  operand.block_stride = stride;
  return operand;
}

void GemmRunner::run(const FloatRows& in, std::span<const Gemm> gemms) {
  if (std::ranges::any_of(gemms, is_reordered)) {
    for (const Gemm& gemm : gemms) run_reordered(in, gemm);
    return;
  }
  const Operand operand = prepare(in, std::ranges::any_of(gemms, needs_blocks), {}, blocks_);
  run_together({operand, operand}, gemms);
}

// Under act-order a matrix needs its own copy of the inputs.
void GemmRunner::run_reordered(const FloatRows& in, Gemm gemm) {
  const FloatRows own = in.slice(std::exchange(gemm.first_token, 0), gemm.out.count);
  const Operand operand = prepare(own, needs_blocks(gemm), gemm.matrix->column_order(), blocks_);
  const bool shares = gemm.up == nullptr || gemm.up->column_order() == gemm.matrix->column_order();
  run_together({operand, shares ? operand : prepare(own, true, gemm.up->column_order(), up_blocks_)}, {&gemm, 1});
}

void GemmRunner::run_together(const Operands& in, std::span<const Gemm> gemms) {
  first_items_.assign(1, 0);
  for (const Gemm& gemm : gemms) {
    first_items_.push_back(first_items_.back() + ceil_div(gemm.out.count, run_tokens(gemm)) * gemm.matrix->panels());
  }
  processor_.pool.for_each(first_items_.back(), 1, [&](int64_t item, int) {
    const auto first_item = std::upper_bound(first_items_.begin(), first_items_.end(), item) - 1;
    const Gemm& gemm = gemms[first_item - first_items_.begin()];
    const int64_t panels = gemm.matrix->panels();
    const int64_t run = run_tokens(gemm);
    const int64_t first = (item - *first_item) / panels * run;
    const int64_t count = std::min(run, gemm.out.count - first);
    Operands tokens{in.matrix.slice(gemm.first_token + first, count), in.up.slice(gemm.first_token + first, count)};
    tokens.matrix.floats += gemm.first_column;
    run_panel(gemm, tokens, first, (item - *first_item) % panels);
  });
}

void GemmRunner::run_panel(const Gemm& gemm, const Operands& operands, int64_t first_token, int64_t panel) const {
  const Kernels& kernels = processor_.kernels;
  using Sums = std::array<float, kMaxRunTokens * kPanelRows>;
  const auto multiply = [&](const PackedMatrix& matrix, const Operand& in, Sums& sums, PanelOutput output) {
    kernels.multiply(matrix.format(), matrix.panel(panel), in, sums.data());
    output.scales = matrix.row_scales(panel);
    output.bias = matrix.bias(panel);
    kernels.finish_panel(sums.data(), in.tokens, output);
  };
  float* out = gemm.out.row(first_token) + panel * kPanelRows;
  const int64_t rows = std::min(kPanelRows, gemm.matrix->rows() - panel * kPanelRows);
  alignas(kCacheLine) Sums sums;
  if (gemm.up == nullptr) {
    return multiply(*gemm.matrix, operands.matrix, sums,
                    {.out = out, .stride = gemm.out.stride, .rows = rows, .accumulate = gemm.accumulate});
  }
  alignas(kCacheLine) Sums ups;
  multiply(*gemm.matrix, operands.matrix, sums, {.out = sums.data(), .stride = kPanelRows, .rows = kPanelRows});
  multiply(*gemm.up, operands.up, ups, {.out = ups.data(), .stride = kPanelRows, .rows = kPanelRows});
  for (int64_t token = 0; token < operands.up.tokens; ++token) {
    kernels.gate(gemm.gating, &sums[token * kPanelRows], &ups[token * kPanelRows], out + token * gemm.out.stride, rows);
  }
}

const ReadAhead* Lookahead::advance(std::span<const Gemm> gemms, const ThreadPool& pool) {
  Entry& entry = entries_[gemms.front().matrix->panel(0)];
  if (entry.memory.empty()) entry.memory = first_panels(gemms, pool);
  if (latest_ != nullptr) latest_->next = &entry;
  latest_ = &entry;
  return entry.next == nullptr ? nullptr : &entry.next->memory;
}

}  // namespace lockstep::cpu
