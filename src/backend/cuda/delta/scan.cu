// The sequential part of delta-rule prefill: carries one head's state through a run's prepared chunks, first to last.
//
// A cluster of two blocks takes a head. In each block, warps 0-3 hold half of the state's value columns, one warp for
// each tensor core. The output norm needs whole rows, so they send the outputs of a chunk's first eight tokens to block
// 0 and of the last eight to block 1, through distributed shared memory. There two teams of four warps take alternate
// chunks: they normalise, gate and store, and request the next records.
#include <algorithm>

#include "backend/cuda/delta/state.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRoleWarps = kHeadTiles / kDeltaScanBlocks;
constexpr int kRoleThreads = 32 * kRoleWarps;
constexpr int kMostStages = 6;
constexpr int kTeams = 2;
constexpr int kScanThreads = (1 + kTeams) * kRoleThreads;
// A team requests chunk n + stages - 1 only once it has all outputs of chunk n and is done with its earlier ones. So
// the state warps can never be this many chunks ahead of either block's writers, and need no "empty" barrier.
constexpr int kOutputBuffers = 2 * kMostStages;
constexpr int kGatesAhead = 2;  // in a team's turns
constexpr int kGateBuffers = kTeams * (kGatesAhead + 1);

// In shared memory, the ring of records follows this.
struct alignas(128) ScanShared {
  StagedOutputs outputs[kOutputBuffers];
  PairGates gates[kGateBuffers][kRoleWarps];
  uint64_t outputs_sent[kOutputBuffers];
  uint64_t stage_filled[kMostStages];
};

// A place in a ring of barriers.
struct Turn {
  __device__ void advance(int places, int size) {
    index += places;
    if (index < size) return;
    index -= size;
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
    DeltaState<kPerChannel> state(head_, tile);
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
      stage.advance(1, head_.args.stages);
      buffer.advance(1, kOutputBuffers);
    }
  }

  __device__ void write_outputs(int team, int warp) const {
    const DeltaOutputs<kPerChannel> outputs(head_, head_.args.output_norm.weight);
    const int first_position = head_.run.old_boundary + 2 * (rank_ * kRoleWarps + warp);
    const auto request_gates = [&](uint32_t index) {
      outputs.request_gates(shared_.gates[index % kGateBuffers][warp], first_position + index * kDeltaChunk,
                            head_.run.end);
      commit_async_copies();
    };
    const bool leads = threadIdx.x % kRoleThreads == 0;
    const int ahead = head_.args.stages - 1;
    wait_then_allow_next(nullptr);
    for (int index = team; leads && index < ahead; index += kTeams) request_record(index, index);
    for (int turn = 0; turn < kGatesAhead; ++turn) request_gates(team + kTeams * turn);
    if (team == kTeams - 1) keep_inputs();
    Turn stage{(ahead + team) % head_.args.stages};
    Turn buffer{team};
#pragma unroll 1
    for (uint32_t index = team; index < chunks_; index += kTeams) {
      const uint32_t sent = shared_address(&shared_.outputs_sent[buffer.index]);
      if (leads) barrier_expect(sent, kStagedBytes);
      wait_for_async_copies<kGatesAhead - 1>();
      barrier_wait(sent, buffer.parity);
      sync_threads(1 + team, kRoleThreads);
      // These outputs were made from a state that had absorbed the previous chunk, so its stage has been read.
      if (leads) request_record(index + ahead, stage.index);
      request_gates(index + kTeams * kGatesAhead);
      outputs.write(shared_.outputs[buffer.index][warp], shared_.gates[index % kGateBuffers][warp],
                    first_position + index * kDeltaChunk, head_.run.end);
      stage.advance(kTeams, head_.args.stages);
      buffer.advance(kTeams, kOutputBuffers);
    }
  }

 private:
  __device__ Chunk* stages() const { return reinterpret_cast<Chunk*>(&shared_ + 1); }

  __device__ void request_record(int index, int stage) const {
    if (index >= chunks_) return;
    const uint32_t filled = shared_address(&shared_.stage_filled[stage]);
    barrier_expect(filled, sizeof(Chunk));
    bulk_load(shared_address(&stages()[stage]), head_.record(head_.run.first_record + index), sizeof(Chunk), filled);
  }

  // Called by one team of each block.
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
__global__ void __cluster_dims__(kDeltaScanBlocks) __launch_bounds__(kScanThreads, 1)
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
    scan.write_outputs(warp / kRoleWarps - 1, warp % kRoleWarps);
  }
}

}  // namespace

static_assert(sizeof(ScanShared) + 3 * delta_record_bytes(true) <= kLeastSharedBytes);

int delta_scan_stages(bool per_channel, int shared_bytes) {
  return std::min<int>(kMostStages, (shared_bytes - sizeof(ScanShared)) / delta_record_bytes(per_channel));
}

KernelShape<DeltaArgs> delta_scan_kernel(bool per_channel, int stages) {
  return {{per_channel ? delta_scan<true> : delta_scan<false>, kTma | kClusters},
          kScanThreads,
          static_cast<int>(sizeof(ScanShared)) + stages * delta_record_bytes(per_channel)};
}

}  // namespace lockstep::cuda
