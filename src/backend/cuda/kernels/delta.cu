// The gated delta rule, chunk by chunk, for one token as for thousands. A block takes one value head of one run.
// A short run prepares each chunk as it goes. A long one's chunks are prepared side by side, and then scanned.
#include "backend/cuda/kernels/delta_state.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kStages = 4;

struct StepShared {
  ChunkOutputs outputs;
  PreparedChunk chunk;
  ChunkWorkspace work;
};

struct ScanShared {
  ChunkOutputs outputs;
  PreparedChunk stages[kStages];
  uint2 gates[kStages + 1][kDeltaChunk][32];
};

// Keeps the inputs that the next step will need again; those of the last chunk may still be in `work`.
// All reads of the ring lie behind a barrier.
__device__ void save_inputs(const DeltaHead& head, const ChunkWorkspace* work) {
  constexpr int kUnits = DeltaHead::kUnits + 1;
  const DeltaRun& run = head.run;
  const int first = max(run.position, run.new_boundary - (kConvTaps - 1));
  const int window_position = work != nullptr ? (run.end - 1) / kDeltaChunk * kDeltaChunk - (kConvTaps - 1) : run.end;
  for (int i = threadIdx.x % kDeltaThreads; i < (run.end - first) * kUnits; i += kDeltaThreads) {
    const int position = first + i / kUnits;
    const int unit = i % kUnits;
    const Bf16* from = position < window_position ? head.fresh_unit(position, unit)
                                                  : &work->window[position - window_position][8 * unit];
    reinterpret_cast<uint4*>(head.ring(position))[unit] =
        unit < DeltaHead::kUnits ? *reinterpret_cast<const uint4*>(from) : uint4{head.fresh_scalars(position), 0, 0, 0};
  }
}

// For a run that is the other kernel's. The first block still leaves the profile's stamp.
__device__ void skip_run(const DeltaArgs& args) {
  if ((blockIdx.x | blockIdx.y) == 0) wait_for_previous_kernel(args.stamp);
}

__global__ void __launch_bounds__(kDeltaThreads, kDeltaBlocksPerSm) delta_step(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<StepShared*>(bytes);
  const DeltaHead head(args, blockIdx.y);
  const DeltaRun& run = head.run;
  if (run.first_record >= 0) return skip_run(args);
  if (const int position = run.old_boundary - (kConvTaps - 1) + static_cast<int>(threadIdx.x);
      position >= 0 && position < run.position) {
    prefetch_to_l2(head.ring(position), 2 * kDeltaInputs);
  }
  ChunkPreparer preparer(head, shared.work);
  preparer.load_taps();
  DeltaState state(head, shared.outputs);
  const DeltaOutputs outputs(head, shared.outputs);
  // The block that will take this one's place then finds its state in L2.
  if (const int later = blockIdx.y + args.runs_at_once; threadIdx.x == 32 && later < gridDim.y) {
    prefetch_to_l2(DeltaHead(args, later).state(), kDeltaStateBytes);
  }
  // The next chain's blocks then start the moment that this one's leave.
  if (args.beside_chain) allow_next_kernel();
  wait_then_allow_next(args.stamp);
#pragma unroll 1
  for (int position = run.old_boundary; position < run.end; position += kDeltaChunk) {
    const DeltaOutputs::Gates gates = outputs.load_gates(position);
    preparer.prepare(position, shared.chunk);
    state.advance(shared.chunk, position);
    __syncthreads();
    outputs.write(position, gates);
  }
  save_inputs(head, &shared.work);
}

// The second half of a scan's block fetches records ahead of the first, and writes outputs behind it.
__device__ void serve_scan(const DeltaHead& head, ScanShared& shared, int chunks) {
  const DeltaOutputs outputs(head, shared.outputs);
  const int thread = threadIdx.x % kDeltaThreads;
  const auto request = [&](int index) {
    const int position = head.run.old_boundary + index * kDeltaChunk + thread / 16;
    if (index < chunks) {
      const uint8_t* from =
          head.args.prepared + (int64_t{head.run.first_record + index} * gridDim.x + head.head) * kDeltaRecordBytes;
#pragma unroll
      for (int first = 0; first < kDeltaRecordBytes; first += 16 * kDeltaThreads) {
        const int at = first + 16 * thread;
        if (at < kDeltaRecordBytes) async_copy(shared_address(&shared.stages[index % kStages]) + at, from + at);
      }
    }
    if (outputs.is_fresh(position)) {
      async_copy(shared_address(shared.gates[index % (kStages + 1)]) + 16 * thread,
                 head.gate(position) + thread % 16 * 8);
    }
    commit_async_copies();
  };
  for (int index = 0; index < kStages - 1; ++index) request(index);
#pragma unroll 1
  for (int index = 0; index <= chunks; ++index) {
    wait_for_async_copies<kStages - 2>();
    sync_threads(1, 2 * kDeltaThreads);
    request(index + kStages - 1);
    if (index == 0) continue;
    const auto* gates = &shared.gates[(index - 1) % (kStages + 1)][thread / 32 * 2];
    outputs.write(head.run.old_boundary + (index - 1) * kDeltaChunk, {gates[0][thread % 32], gates[1][thread % 32]});
  }
  save_inputs(head, nullptr);
}

__global__ void __launch_bounds__(2 * kDeltaThreads) delta_scan(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<ScanShared*>(bytes);
  const DeltaHead head(args, blockIdx.y);
  if (head.run.first_record < 0) return skip_run(args);
  const int chunks = ceil_div(head.run.end - head.run.old_boundary, kDeltaChunk);
  if (threadIdx.x >= kDeltaThreads) {
    wait_then_allow_next(nullptr);
    return serve_scan(head, shared, chunks);
  }
  DeltaState state(head, shared.outputs);
  wait_for_previous_kernel(args.stamp);
#pragma unroll 1
  for (int index = 0; index < chunks; ++index) {
    sync_threads(1, 2 * kDeltaThreads);
    state.advance(shared.stages[index % kStages], head.run.old_boundary + index * kDeltaChunk);
  }
  sync_threads(1, 2 * kDeltaThreads);
}

__global__ void __launch_bounds__(kDeltaThreads, 5) delta_records(const __grid_constant__ DeltaArgs args) {
  __shared__ PreparedChunk chunk;
  __shared__ ChunkWorkspace work;
  const DeltaRecord record = args.records[blockIdx.y];
  const DeltaHead head(args, record.run);
  ChunkPreparer preparer(head, work);
  preparer.load_taps();
  wait_then_allow_next(args.stamp);
  preparer.prepare(record.position, chunk);
  auto* to =
      reinterpret_cast<uint4*>(args.prepared + (int64_t{blockIdx.y} * gridDim.x + head.head) * kDeltaRecordBytes);
  for (int i = threadIdx.x; i < kDeltaRecordBytes / 16; i += kDeltaThreads) to[i] = reinterpret_cast<uint4*>(&chunk)[i];
}

}  // namespace

static_assert(sizeof(StepShared) <= kMixerSharedBytes && sizeof(ScanShared) <= kLeastSharedBytes);

KernelShape<DeltaArgs> delta_records_kernel() { return {delta_records, kDeltaThreads}; }
KernelShape<DeltaArgs> delta_scan_kernel() { return {delta_scan, 2 * kDeltaThreads, sizeof(ScanShared)}; }
KernelShape<DeltaArgs> delta_step_kernel() { return {delta_step, kDeltaThreads, sizeof(StepShared)}; }

}  // namespace lockstep::cuda
