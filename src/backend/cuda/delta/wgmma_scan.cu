// The delta rule's scan (scan.cuh) on wgmma. The four state warps are a warpgroup, which reads a chunk's rows from
// shared memory once. While the tensor cores recall, it decays the state; while they absorb, it sends the outputs and
// convolves the next chunk's values. The sums are those of mma.sync, in the same steps of 16.
#include "backend/cuda/delta/scan.cuh"
#include "backend/cuda/runtime/wgmma.cuh"

namespace lockstep::cuda {
namespace {

// Two blocks share an SM's registers.
constexpr int kStateRegisters = 160;
constexpr int kWriterRegisters = 96;

// clang-format off
#define LOCKSTEP_FP16_WGMMA(name, columns, sums, transposed) \
  __device__ void name(float (&d)[sums], uint32_t (&a)[4], uint64_t b, int accumulate) { \
    asm volatile("{.reg .pred keep; setp.ne.b32 keep, %5, 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" LOCKSTEP_NAMES_##sums "}," \
                 "{%0, %1, %2, %3}, %4, keep, 1, 1, " #transposed ";}" \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(accumulate), LOCKSTEP_SUMS_##sums(0)); \
  }
LOCKSTEP_FP16_WGMMA(wgmma_fp16, 32, 16, 0)
LOCKSTEP_FP16_WGMMA(wgmma_fp16_transposed, 128, 64, 1)
// clang-format on

template <bool kPerChannel>
__device__ void carry_state(const ScanBlock<kPerChannel>& block, int warp) {
  using Rows = RecordRows<kPerChannel>;
  constexpr int kPanelBytes = sizeof(Rows) / 2;
  float sums[8 * kHeadTiles] = {};
  auto& state = reinterpret_cast<TileSums(&)[kHeadTiles]>(sums);
  StateCarrier<kPerChannel> carrier(block, warp, state);
  TileSums values;
  const ScanStage<kPerChannel>* next = &carrier.receive(false, values);
  const auto carry_chunk = [&](uint32_t index) {
    const ChunkTerms<kPerChannel>& terms = next->terms;
    const uint64_t rows = swizzled_tile_descriptor(shared_address(next->rows.panels));
    const uint64_t absorbed =
        swizzled_tile_descriptor(shared_address(next->rows.panels[0][Rows::kAbsorbed]), kPanelBytes);
    uint32_t operands[kHeadTiles][4];
    float recalled[16];
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      to_operand(state[tile], operands[tile]);
      pin(operands[tile]);
      add_grain(state[tile]);
    }
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      wgmma_fp16(recalled, operands[tile], rows + tile / 4 * (kPanelBytes / 16) + tile % 4 * 2, tile > 0);
    }
    wgmma_commit();
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) decay_state(terms, tile, state[tile]);
    pin(sums);
    const bool has_arrived = carrier.has_arrived();
    wgmma_wait();
    pin(recalled);

    ChunkStep<kPerChannel> step;
    step.take_recalled(recalled);
    step.subtract_from(terms, values);
    step.solve(terms);
    step.mix(terms);
    uint32_t updates[4];
    step.absorbed_updates(terms, updates);
    // An mma.sync that came after the wgmma would hold up all that follows it. The mask is always zero.
    updates[0] |= step.output_bits() & (gridDim.z - 1);
    pin(updates);
    wgmma_fence();
    wgmma_fp16_transposed(sums, updates, absorbed, 1);
    wgmma_commit();
    carrier.send(step);
    // The branch also keeps the compiler from moving the wait ahead of this work.
    if (index + 1 < block.chunks) next = &carrier.receive(has_arrived, values);
    wgmma_wait();
    pin(sums);
  };
  carrier.run(state, carry_chunk);
}

template <bool kPerChannel>
__global__ void __cluster_dims__(kScanBlocks) __launch_bounds__(kScanThreads, 2)
    delta_wgmma_scan(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const ScanBlock<kPerChannel> block(args, bytes);
  if (const int warp = delta_warp(); warp < kStateWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kStateRegisters));
    carry_state(block, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWriterRegisters));
    ScanWriter<kPerChannel>(block).run(warp - kStateWarps);
  }
}

}  // namespace

KernelShape<DeltaArgs> delta_wgmma_scan_kernel(bool per_channel, int stages) {
  return {{per_channel ? delta_wgmma_scan<true> : delta_wgmma_scan<false>, kTma | kClusters | kWgmma},
          kScanThreads,
          delta_scan_bytes(per_channel, stages, kScanBlocks)};
}

}  // namespace lockstep::cuda
