// The delta rule's scan (scan.cuh) on mma.sync. Each warp loads the chunk's rows for itself.
#include "backend/cuda/delta/scan.cuh"

namespace lockstep::cuda {
namespace {

template <bool kPerChannel>
__device__ void carry_state(const ScanBlock<kPerChannel>& block, int warp) {
  using Rows = RecordRows<kPerChannel>;
  const uint32_t lane = threadIdx.x % 32;
  TileSums state[kHeadTiles] = {};
  StateCarrier<kPerChannel> carrier(block, warp, state);
  bool has_arrived = false;
  carrier.run(state, [&](uint32_t /*index*/) {
    TileSums values;
    ScanStage<kPerChannel>& stage = carrier.receive(has_arrived, values);
    ChunkStep<kPerChannel> step;
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const uint32_t address = shared_address(&stage.rows.at(lane / 16 * 8 + lane % 8, 2 * tile + lane / 8 % 2));
      uint32_t keys[4];
      uint32_t queries[4];
      uint32_t operand[4];
      load_matrices(keys, address);
      load_matrices(queries, address + Rows::kQueries * sizeof(stage.rows.panels[0][0]));
      to_operand(state[tile], operand);
      step.recall(operand, keys, queries);
    }
    step.subtract_from(stage.terms, values);
    step.solve(stage.terms);
    step.mix(stage.terms);
    has_arrived = carrier.has_arrived();
    uint32_t updates[4];
    step.absorbed_updates(stage.terms, updates);
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      uint32_t keys[4];
      load_matrices_transposed(keys, shared_address(&stage.rows.at(Rows::kAbsorbed + lane % 16, 2 * tile + lane / 16)));
      add_grain(state[tile]);
      decay_state(stage.terms, tile, state[tile]);
      multiply_tiles(state[tile], updates, keys);
    }
    carrier.send(step);
  });
}

template <bool kPerChannel>
__global__ void __launch_bounds__(kScanThreads, 1) delta_mma_scan(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const ScanBlock<kPerChannel> block(args, bytes);
  if (const int warp = delta_warp(); warp < kStateWarps) {
    carry_state(block, warp);
  } else {
    ScanWriter<kPerChannel>(block).run(warp - kStateWarps);
  }
}

}  // namespace

KernelShape<DeltaArgs> delta_mma_scan_kernel(bool per_channel, int stages, int blocks) {
  return {per_channel ? delta_mma_scan<true> : delta_mma_scan<false>, scan_threads(blocks),
          delta_scan_bytes(per_channel, stages, blocks)};
}

}  // namespace lockstep::cuda
