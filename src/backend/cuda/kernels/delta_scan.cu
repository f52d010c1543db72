// Carries a head's state through the prepared chunks of a long run. Each block of a cluster keeps half of the value
// columns in four warps, one on each tensor core. Its other four warps finish half of each chunk's tokens.
#include <algorithm>

#include "backend/cuda/kernels/delta_state.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRoleWarps = kHeadTiles / kDeltaScanBlocks;
constexpr int kRoleThreads = 32 * kRoleWarps;
constexpr int kMostStages = 6;
// A block requests chunk n + stages - 1 once it has all outputs of chunk n, and is done with the earlier ones.
// So no state warp is ever this far ahead of either block's writing, and none has to ask whether a buffer is free.
constexpr int kOutputBuffers = 2 * kMostStages;
constexpr int kGateBuffers = 4;

// The stages follow.
struct alignas(128) ScanShared {
  StagedOutputs outputs[kOutputBuffers];
  Bf16 gates[kGateBuffers][kRoleWarps][2][kDeltaHeadSize];
  uint64_t outputs_sent[kOutputBuffers];
  uint64_t stage_filled[kMostStages];
};

// A place in a ring of barriers.
struct Turn {
  __device__ void advance(int size) {
    if (++index < size) return;
    index = 0;
    parity ^= 1;
  }

  int index = 0;
  uint32_t parity = 0;
};

template <bool kPerChannel>
class Scan {
 public:
  using Chunk = PreparedChunk<kPerChannel>;

  __device__ Scan(const DeltaHead<kPerChannel>& head, ScanShared& shared)
      : head_(head), shared_(shared), chunks_(ceil_div(head.run.end - head.run.old_boundary, kDeltaChunk)) {}

  __device__ void carry_state(int warp) const {
    const int tile = rank_ * kRoleWarps + warp;
    DeltaState<kPerChannel> state(head_, tile, false);
    uint32_t places[kDeltaScanBlocks];
    uint32_t barriers[kDeltaScanBlocks];
#pragma unroll
    for (int rank = 0; rank < kDeltaScanBlocks; ++rank) {
      places[rank] = address_in_block(shared_address(staged_place(shared_.outputs[0], tile)), rank);
      barriers[rank] = address_in_block(shared_address(shared_.outputs_sent), rank);
    }
    wait_for_previous_kernel(head_.args.stamp);
    Turn stage;
    Turn buffer;
#pragma unroll 1
    for (int position = head_.run.old_boundary; position < head_.run.end; position += kDeltaChunk) {
      barrier_wait(shared_address(&shared_.stage_filled[stage.index]), stage.parity);
      const Chunk& chunk = stages()[stage.index];
      ChunkSums sums = state.recall(chunk);
      uint2 halves[kDeltaScanBlocks];
      state.solve(chunk, sums, halves);
      state.absorb(chunk, sums.updates);
#pragma unroll
      for (int rank = 0; rank < kDeltaScanBlocks; ++rank) {
        send_to_block(places[rank] + buffer.index * sizeof(StagedOutputs), halves[rank],
                      barriers[rank] + buffer.index * sizeof(uint64_t));
      }
      if (position + kDeltaChunk == head_.run.new_boundary) state.store();
      stage.advance(head_.args.stages);
      buffer.advance(kOutputBuffers);
    }
  }

  __device__ void write_outputs(int warp) const {
    const DeltaOutputs<kPerChannel> outputs(head_);
    const int ahead = head_.args.stages - 1;
    const int first_position = head_.run.old_boundary + 2 * (rank_ * kRoleWarps + warp);
    const auto request_gates = [&](uint32_t index) {
      const int lane = threadIdx.x % 32;
      if (const int at = first_position + index * kDeltaChunk + lane / 16; head_.is_fresh(at)) {
        async_copy(shared_address(shared_.gates[index % kGateBuffers][warp]) + 16 * lane,
                   outputs.gates(at) + lane % 16 * 8);
      }
      commit_async_copies();
    };
    wait_then_allow_next(nullptr);
    Turn stage;
    for (int index = 0; index < ahead; ++index) request_record(index, stage);
    for (int index = 0; index < kGateBuffers - 1; ++index) request_gates(index);
    keep_inputs();
    Turn buffer;
#pragma unroll 1
    for (uint32_t index = 0; index < chunks_; ++index) {
      const uint32_t sent = shared_address(&shared_.outputs_sent[buffer.index]);
      if (threadIdx.x == kRoleThreads) barrier_expect(sent, kStagedBytes);
      wait_for_async_copies<kGateBuffers - 2>();
      barrier_wait(sent, buffer.parity);
      sync_threads(1, kRoleThreads);
      // These outputs were made from a state that had absorbed the previous chunk, so its stage has been read.
      request_record(index + ahead, stage);
      request_gates(index + kGateBuffers - 1);
      const auto& gates = shared_.gates[index % kGateBuffers][warp];
      outputs.write(shared_.outputs[buffer.index][warp], {outputs.own_gates(gates[0]), outputs.own_gates(gates[1])},
                    first_position + index * kDeltaChunk, head_.run.end);
      buffer.advance(kOutputBuffers);
    }
  }

 private:
  __device__ Chunk* stages() const { return reinterpret_cast<Chunk*>(&shared_ + 1); }

  __device__ void request_record(int index, Turn& stage) const {
    if (threadIdx.x == kRoleThreads && index < chunks_) {
      const uint32_t filled = shared_address(&shared_.stage_filled[stage.index]);
      barrier_expect(filled, sizeof(Chunk));
      bulk_load(shared_address(&stages()[stage.index]), head_.record(head_.run.first_record + index), sizeof(Chunk),
                filled);
    }
    stage.advance(head_.args.stages);
  }

  __device__ void keep_inputs() const {
    const int thread = rank_ * kRoleThreads + threadIdx.x % kRoleThreads;
    const DeltaInputs<kPerChannel> inputs(head_, thread);
    if (const int at = inputs.first_kept() + kDeltaThreads - 1 - thread; at < head_.run.end) {
      inputs.keep_scalars(at, inputs.load_scalars(at));
    }
    inputs.keep_from_rows();
  }

  const DeltaHead<kPerChannel>& head_;
  ScanShared& shared_;
  const int chunks_;
  const int rank_ = blockIdx.x % kDeltaScanBlocks;
};

template <bool kPerChannel>
__global__ void __cluster_dims__(kDeltaScanBlocks) __launch_bounds__(2 * kRoleThreads, 1)
    delta_scan(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(128) uint8_t bytes[];
  auto& shared = *reinterpret_cast<ScanShared*>(bytes);
  const DeltaHead<kPerChannel> head(args, blockIdx.y, blockIdx.x / kDeltaScanBlocks);
  if (head.run.first_record < 0) return skip_run(args);
  if (threadIdx.x < kOutputBuffers) barrier_init(shared_address(&shared.outputs_sent[threadIdx.x]), 1);
  if (threadIdx.x < kMostStages) barrier_init(shared_address(&shared.stage_filled[threadIdx.x]), 1);
  fence_async_proxy();
  sync_cluster_threads();
  const Scan<kPerChannel> scan(head, shared);
  if (const int warp = delta_warp(); warp < kRoleWarps) {
    scan.carry_state(warp);
  } else {
    scan.write_outputs(warp - kRoleWarps);
  }
}

}  // namespace

static_assert(sizeof(ScanShared) + 3 * delta_record_bytes(true) <= kLeastSharedBytes);

int delta_scan_stages(bool per_channel, int shared_bytes) {
  return std::min<int>(kMostStages, (shared_bytes - sizeof(ScanShared)) / delta_record_bytes(per_channel));
}

KernelShape<DeltaArgs> delta_scan_kernel(bool per_channel, int stages) {
  return {per_channel ? delta_scan<true> : delta_scan<false>, 2 * kRoleThreads,
          static_cast<int>(sizeof(ScanShared)) + stages * delta_record_bytes(per_channel)};
}

}  // namespace lockstep::cuda
