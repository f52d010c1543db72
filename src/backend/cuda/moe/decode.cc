#include "backend/cuda/moe/decode.h"

#include <algorithm>
#include <vector>

#include "backend/cuda/moe/decode_arguments.h"
#include "backend/cuda/moe/weights.h"

namespace lockstep::cuda {
namespace {

ExpertMatrix matrix_of(const PackedSubmatrix& sub) {
  const GemmShape& shape = sub.shape;
  const int row_tile_bytes = shape.k_tiles * weight_tile_bytes(shape.packing);
  return {.weight_tiles = sub.weight_tiles,
          .row_terms = sub.row_terms,
          .block_scales = sub.block_scales,
          .shape = shape,
          .row_tile_bytes = row_tile_bytes,
          .part_tiles = shape.k_tiles / shape.k_parts,
          .part_bytes = row_tile_bytes / shape.k_parts,
          .piece_bytes = ring_piece_bytes(shape.packing),
          .inputs = sub.inputs,
          .outputs = sub.outputs};
}

PackingSet packings_of(std::initializer_list<ExpertMatrix> matrices) {
  PackingSet packings = 0;
  for (const ExpertMatrix& matrix : matrices) packings |= matrix.shape.row_tiles > 0 ? only(matrix.shape.packing) : 0;
  return packings;
}

}  // namespace

void launch_moe_decode(Gpu& gpu, const DeviceExperts& experts, const MoeDecodeRows& rows, int tokens,
                       const Label& label) {
  const PackedExpert& routed = experts.routed;
  const PackedExpert shared = experts.shared.value_or(PackedExpert{});
  const Buffer& exchange = experts.exchange();
  MoeDecodeArgs args{rows};
  args.routing = experts.routing();
  args.up[0] = matrix_of(routed.gate_up);
  args.up[1] = matrix_of(shared.gate_up);
  args.down[0] = matrix_of(routed.down);
  args.down[1] = matrix_of(shared.down);
  args.places_per_expert = experts.places_per_expert;
  args.gate = gate_curve(experts.shape.gating);
  args.exchange = {exchange.as<uint32_t>(), exchange.as() + kTicketBytes,
                   static_cast<int>(exchange.bytes() - kTicketBytes) / 2};
  args.hidden = experts.router.inputs;
  std::vector<GemmShape> router;
  for (const PackedSubmatrix& sub : experts.router.submatrices) {
    args.router[router.size()] = matrix_of(sub);
    router.push_back(sub.shape);
  }
  args.plan = plan_moe_decode({experts.shape, router, {routed.gate_up, routed.down}, {shared.gate_up, shared.down}},
                              tokens, gpu.resident_blocks(), gpu.features());
  const ExpertSchedule& plan = args.plan;
  const Kernel<MoeDecodeArgs> kernel =
      experts.is_native() ? fp8_moe_decode_kernel()
                          : moe_decode_kernel(packings_of({args.up[0], args.up[1], args.down[0], args.down[1]}),
                                              packings_of({args.router[0], args.router[1]}));
  for (; args.first_token < tokens; args.first_token += plan.tokens) {
    const Grid grid{plan.blocks, std::min(plan.tokens, tokens - args.first_token), 32 * plan.warps, plan.shared_bytes};
    gpu.launch(kernel, grid, args, label);
  }
}

}  // namespace lockstep::cuda
