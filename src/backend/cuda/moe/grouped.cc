#include "backend/cuda/moe/grouped.h"

#include <utility>

#include "backend/cuda/gemm/tensor_maps.h"
#include "backend/cuda/moe/grouped_arguments.h"

namespace lockstep::cuda {
namespace {

// Where one kind of expert finds and leaves its rows.
struct ExpertRows {
  const uint8_t* in;
  uint8_t* inner;
  float* inner_scales;
  uint8_t* out;
};

ExpertGemm gemm_of(const PackedSubmatrix& sub, const ExpertGemmCut& cut) {
  return {.weights = experts_map(sub.weight_tiles, sub.shape, cut.piece_bytes, kItemRowTiles),
          .row_terms = sub.row_terms,
          .block_scales = sub.block_scales,
          .shape = sub.shape,
          .in_stride = cut.panels * kPanelBytes};
}

void describe_expert(GroupedArgs& args, ExpertGemmId first, const PackedExpert& expert, const ExpertRows& rows) {
  ExpertGemm& up = args.gemms[first] = gemm_of(expert.gate_up, args.plan.cuts[first]);
  ExpertGemm& down = args.gemms[first + 1] = gemm_of(expert.down, args.plan.cuts[first + 1]);
  up.in = rows.in;
  up.out = rows.inner;
  up.out_stride = down.in_stride;
  up.inner_scales = rows.inner_scales;
  down.in = rows.inner;
  down.out = rows.out;
  down.out_stride = expert.down.outputs * static_cast<int>(sizeof(Bf16));
  down.inner_scales = rows.inner_scales;
}

}  // namespace

void launch_grouped_experts(Gpu& gpu, const DeviceExperts& experts, const GroupedPlan& plan,
                            const ExpertWorkspace& offsets, const DeviceRows& in, Label label) {
  uint8_t* workspace = gpu.workspace().as();
  const auto floats = [=](int64_t offset) { return reinterpret_cast<float*>(workspace + offset); };
  GroupedArgs args{.plan = plan,
                   .tokens = in.count,
                   .gate = gate_curve(experts.shape.gating),
                   .is_biased = experts.shape.biased,
                   .token_scales = floats(offsets.token_scales),
                   .tile_count = &reinterpret_cast<const ExpertDirectory*>(workspace + offsets.directory)->tiles,
                   .tiles = reinterpret_cast<const ExpertTile*>(workspace + offsets.tiles),
                   .lists = reinterpret_cast<const int32_t*>(workspace + offsets.lists),
                   .progress = reinterpret_cast<int32_t*>(workspace + offsets.progress)};
  const uint8_t* rows =
      experts.is_native() ? workspace + offsets.quantized : reinterpret_cast<const uint8_t*>(in.normalized());
  describe_expert(args, kRoutedUp, experts.routed,
                  {rows, workspace + offsets.inner, floats(offsets.inner_scales), workspace + offsets.sorted});
  if (experts.shared) {
    describe_expert(
        args, kSharedUp, *experts.shared,
        {rows, workspace + offsets.shared_inner, floats(offsets.shared_inner_scales), workspace + offsets.shared_out});
  }
  gpu.launch(experts.is_native() ? fp8_experts_kernel() : expanded_experts_kernel(),
             {plan.blocks, 1, plan.threads, plan.shared_bytes}, args, std::move(label));
}

}  // namespace lockstep::cuda
