#include "backend/cuda/lora/lora.h"

#include <optional>
#include <vector>

#include "backend/common/adapters.h"
#include "backend/cuda/lora/arguments.h"

namespace lockstep::cuda {
namespace {

// Up to here, `expand` is bound by latency and not by memory.
constexpr int kSmallStepTokens = 256;

// Its gate and up alternate in eights, as its rows do.
PackedSubmatrix ungated(PackedSubmatrix sub) {
  if (sub.gated) sub.outputs = sub.shape.row_tiles * kTileRows;
  return sub;
}

// Runs the base GEMM into `floats`. Returns ExpandArgs::first_up.
int multiply_base(Gemms& gemms, const GemmInput& in, const DeviceMatrix& matrix, const Gemms::Target& floats) {
  const std::vector<PackedSubmatrix>& subs = matrix.submatrices;
  if (!matrix.gated) {
    gemms.multiply_matrix(in, matrix, floats);
    return 0;
  }
  gemms.multiply(in, ungated(subs[0]), floats);
  if (subs.size() == 1) return 0;
  const int first_up = floats.stride / 2;
  gemms.multiply(in, subs[1], {floats.epilogue, floats.rows + first_up * sizeof(float), floats.stride}, false);
  return first_up;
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
  const auto shrink = [&](bool runs_beside) {
    gpu.launch(lora_shrink_kernel(),
               {tiles.count, layout.parts * layout.rank_tiles * layout.k_parts, 32 * kShrinkWarps},
               ShrinkArgs{shared, in.rows, in.stride, in.scales, runs_beside},
               {fmt::format("LoRA shrink {}x{}", layout.parts, layout.inputs)});
  };
  const Gemms::Target floats{Epilogue::kFloat, gpu.workspace().as(), workspace.stride};
  ExpandArgs args{shared,
                  {gpu.workspace().as<float>(), 1, in.tokens, workspace.stride},
                  target.epilogue,
                  gate_curve(first.gating),
                  0,
                  target.rows,
                  target.stride};
  if (matrix.submatrices.size() == 1 && gemms.is_one_wgmma(in, first, floats)) {
    args.base = gemms.multiply_unfinished(in, ungated(first), floats).value_or(args.base);
    shrink(true);
  } else {
    shrink(false);
    args.first_up = multiply_base(gemms, in, matrix, floats);
  }
  const ExpandKernel expand = lora_expand_kernel(matrix.gated, args.base.planes > 1, in.tokens <= kSmallStepTokens);
  gpu.launch(
      expand.kernel,
      {tiles.count, ceil_div(layout.outputs, kExpandWarps * expand.warp_units * kUnitOutputs), 32 * kExpandWarps}, args,
      {fmt::format("LoRA expand {}x{}", layout.outputs, layout.inputs)});
}

}  // namespace lockstep::cuda
