#include "backend/cuda/lora/lora.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "backend/common/adapters.h"
#include "backend/cuda/lora/arguments.h"

namespace lockstep::cuda {
namespace {

// With more tokens, a GEMM does not wait for memory.
constexpr int kMemoryBoundTokens = 256;
constexpr int64_t kAheadBytes = 8 << 20;

WeightsAhead first_weights(const PackedSubmatrix& sub, int tokens) {
  if (tokens > kMemoryBoundTokens || is_native(sub.shape.packing)) return {};
  const GemmShape& shape = sub.shape;
  const int tile_bytes = weight_tile_bytes(shape.packing);
  const int runs = shape.row_tiles * shape.k_parts;
  const int run_tiles = shape.k_tiles / shape.k_parts;
  const int tiles = static_cast<int>(std::min<int64_t>(kAheadBytes / runs / tile_bytes, run_tiles));
  return {sub.weight_tiles, tiles > 0 ? runs : 0, run_tiles * tile_bytes, tiles * tile_bytes};
}

// Runs the base GEMM without its epilogue's rounding and gating, and tells `args` where the results lie.
void multiply_base(Gemms& gemms, const GemmInput& in, const DeviceMatrix& matrix, float* floats, int stride,
                   ExpandArgs& args) {
  const auto at = [&](int column) {
    return Gemms::Target{Epilogue::kFloat, reinterpret_cast<uint8_t*>(floats + column), stride};
  };
  const std::vector<PackedSubmatrix>& subs = matrix.submatrices;
  args.base = {.sums = floats, .planes = 1, .tokens = in.tokens, .stride = stride};
  if (!matrix.gated) {
    const std::optional<Partials> planes = subs.size() == 1 ? gemms.multiply_split(in, subs[0]) : std::nullopt;
    if (!planes) return gemms.multiply_matrix(in, matrix, at(0));
    args.base = *planes;
  } else if (subs.size() == 1) {
    PackedSubmatrix both = subs[0];
    both.outputs = both.shape.row_tiles * kTileRows;
    gemms.multiply(in, both, at(0));
  } else {
    args.first_up = stride / 2;
    gemms.multiply(in, subs[0], at(0));
    gemms.multiply(in, subs[1], at(args.first_up), false);
  }
}

}  // namespace

DeviceAdapters::DeviceAdapters(Gpu& gpu, const AdapterShape& shape)
    : Adapters(shape), layout(plan_lora_layout(shape)), dependency_(gpu), memory_(gpu.allocate(bytes_for(shape))) {}

int64_t DeviceAdapters::bytes_for(const AdapterShape& shape) {
  return kSlotHeaderBytes + shape.slots * plan_lora_layout(shape).slot_bytes;
}

void DeviceAdapters::refill(Gpu& gpu, int slot, std::span<const LowRankUpdate> updates) const {
  validate_refill(shape, slot, updates);
  const std::vector<uint8_t> packed = pack_updates(shape, updates);
  gpu.copy(memory_.as() + slot_offset(layout, slot), packed.data(), std::ssize(packed));
}

bool takes_adapters(StepRunner& runner, const Rows& in, const DeviceMatrix& matrix) {
  if (matrix.adapters == nullptr || runner.descriptor().lora_tiles.count == 0) return false;
  const Adapters* adapters = adapters_to_apply(runner.step(), matrix, in, matrix.outputs * (matrix.gated ? 2 : 1));
  if (adapters->shape.gated != matrix.gated) fail("a gated matrix and its adapters must both be so");
  runner.require([&runner, adapters] { require_adapter_slot(adapters->shape, runner.descriptor().highest_adapter); });
  return true;
}

void multiply_with_adapters(Gpu& gpu, const StepRunner& runner, Gemms& gemms, const GemmInput& in,
                            const DeviceMatrix& matrix, const Gemms::Target& target) {
  const auto& adapters = static_cast<const DeviceAdapters&>(*matrix.adapters);
  const LoraLayout& layout = adapters.layout;
  const Section tiles = runner.descriptor().lora_tiles;
  const LoraWorkspace workspace = plan_lora_workspace(adapters.shape, in.tokens);
  const LoraArgs shared{.tiles = runner.on_device<LoraTile>(tiles),
                        .slots = adapters.memory().as(),
                        .layout = layout,
                        .low = reinterpret_cast<float*>(gpu.workspace().as() + workspace.low)};
  const PackedSubmatrix& first = matrix.submatrices[0];
  gpu.launch(lora_shrink_kernel(), {tiles.count, layout.parts * layout.rank_tiles * layout.k_parts, 32 * kShrinkWarps},
             ShrinkArgs{shared, in.rows, in.stride, in.scales, first_weights(first, in.tokens)},
             {fmt::format("LoRA shrink {}x{}", layout.parts, layout.inputs)});
  ExpandArgs args{shared};
  multiply_base(gemms, in, matrix, gpu.workspace().as<float>(), workspace.stride, args);
  args.epilogue = target.epilogue;
  args.gate = gate_curve(first.gating);
  args.out = target.rows;
  args.out_stride = target.stride;
  gpu.launch(lora_expand_kernel(matrix.gated),
             {tiles.count, ceil_div(layout.outputs, kExpandWarps * kStripOutputs), 32 * kExpandWarps}, args,
             {fmt::format("LoRA expand {}x{}", layout.outputs, layout.inputs)});
}

}  // namespace lockstep::cuda
