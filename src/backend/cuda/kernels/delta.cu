// The gated delta rule, chunk by chunk, for one token as for thousands. A block takes one value head of one run, and
// each of its warps keeps 16 value columns of the state, transposed, in tensor-core fragments.
#include "backend/cuda/kernels/delta_chunk.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kStages = 4;
constexpr int kStateFragments = kDeltaHeadSize / 8;
constexpr int kOutputStride = kDeltaHeadSize + 4;

struct InPlace {
  PreparedChunk chunk;
  ChunkWorkspace work;
};

struct FromRecords {
  PreparedChunk stages[kStages];
  uint2 gates[kStages + 1][kDeltaChunk][32];  // outputs are written a chunk late
};

struct ScanShared {
  float outputs[2][kDeltaChunk][kOutputStride];
  union {
    InPlace in_place;
    FromRecords records;
  };
};

// Sums for 16 value columns and 16 tokens.
using TokenSums = float[2][4];

__device__ void to_operand(const TokenSums& sums, uint32_t (&operand)[4]) {
#pragma unroll
  for (int r = 0; r < 4; ++r) operand[r] = pack_f16(sums[r / 2][r % 2 * 2], sums[r / 2][r % 2 * 2 + 1]);
}

class DeltaScan {
 public:
  __device__ DeltaScan(const DeltaHead& head, ScanShared& shared)
      : head_(head), run_(head.run), shared_(shared), norm_weight_(load_four(head.args.output_norm.weight + 4 * lane_)) {
    const bool paced = head.args.beside_chain && run_.old_boundary > 0;
    if (paced && threadIdx.x == 0) prefetch_to_l2(head.state(), kDeltaStateBytes);
#pragma unroll
    for (int f = 0; f < kStateFragments; ++f) {
      // All loads at once would overfill L1, and hold up the shared-memory loads of the chain's block.
      if (paced && f > 0 && f % 2 == 0) __syncthreads_or(state_[f - 1][0] > 0);
      const float4 four = run_.old_boundary > 0 ? __ldcs(stored_state(f)) : float4{};
      state_[f][0] = four.x;
      state_[f][1] = four.y;
      state_[f][2] = four.z;
      state_[f][3] = four.w;
    }
  }

  __device__ void scan_in_place() {
    ChunkPreparer preparer(head_, shared_.in_place.work);
    preparer.load_taps();
    if (const int position = run_.old_boundary - (kConvTaps - 1) + static_cast<int>(threadIdx.x);
        position >= 0 && position < run_.position) {
      prefetch_to_l2(head_.ring(position), 2 * kDeltaInputs);
    }
    // The block that will take this one's place then finds its state in L2.
    if (const int later = blockIdx.y + head_.args.runs_at_once; threadIdx.x == 32 && later < gridDim.y) {
      prefetch_to_l2(DeltaHead(head_.args, later).state(), kDeltaStateBytes);
    }
    wait_then_allow_next(head_.args.stamp);
#pragma unroll 1
    for (int position = run_.old_boundary; position < run_.end; position += kDeltaChunk) {
      const Gates gates = load_gates(position);
      preparer.prepare(position, shared_.in_place.chunk);
      advance(shared_.in_place.chunk, position);
      __syncthreads();
      write_outputs(position, gates);
    }
  }

  __device__ void scan_records() {
    wait_then_allow_next(head_.args.stamp);
    const int chunks = ceil_div(run_.end - run_.old_boundary, kDeltaChunk);
    for (int index = 0; index < kStages - 1; ++index) load_record(index, chunks);
#pragma unroll 1
    for (int index = 0; index <= chunks; ++index) {
      const int position = run_.old_boundary + index * kDeltaChunk;
      wait_for_async_copies<kStages - 2>();
      __syncthreads();
      load_record(index + kStages - 1, chunks);
      if (index < chunks) advance(shared_.records.stages[index % kStages], position);
      if (index == 0) continue;
      const auto& gates = shared_.records.gates[(index - 1) % (kStages + 1)];
      write_outputs(position - kDeltaChunk, {gates[2 * warp_][lane_], gates[2 * warp_ + 1][lane_]});
    }
  }

  // Keeps the inputs that the next step will need again. All reads of the ring lie behind a barrier.
  __device__ void save_inputs() const {
    const int first = max(run_.position, run_.new_boundary - (kConvTaps - 1));
    constexpr int kUnits = DeltaHead::kUnits + 1;
    const int last_chunk = (run_.end - 1) / kDeltaChunk * kDeltaChunk;
    const int window_position = run_.first_record < 0 ? last_chunk - (kConvTaps - 1) : run_.end;
    for (int i = threadIdx.x; i < (run_.end - first) * kUnits; i += kDeltaThreads) {
      const int position = first + i / kUnits;
      const int unit = i % kUnits;
      const Bf16* from = position < window_position ? head_.fresh_unit(position, unit)
                                                    : &shared_.in_place.work.window[position - window_position][8 * unit];
      reinterpret_cast<uint4*>(head_.ring(position))[unit] =
          unit < DeltaHead::kUnits ? *reinterpret_cast<const uint4*>(from) : uint4{head_.fresh_scalars(position), 0, 0, 0};
    }
  }

 private:
  struct Gates {
    uint2 token[2];
  };

  __device__ float4* stored_state(int fragment) const {
    return reinterpret_cast<float4*>(head_.state()) + fragment * kDeltaThreads + threadIdx.x;
  }
  __device__ bool is_fresh(int position) const { return position >= run_.position && position < run_.end; }

  __device__ void load_record(int index, int chunks) {
    if (index < chunks) {
      const uint8_t* from =
          head_.args.prepared + (int64_t{run_.first_record + index} * gridDim.x + head_.head) * kDeltaRecordBytes;
      for (int at = 16 * threadIdx.x; at < kDeltaRecordBytes; at += 16 * kDeltaThreads) {
        async_copy(shared_address(&shared_.records.stages[index % kStages]) + at, from + at);
      }
      const int position = run_.old_boundary + index * kDeltaChunk + threadIdx.x / 16;
      if (is_fresh(position)) {
        async_copy(shared_address(shared_.records.gates[index % (kStages + 1)]) + 16 * threadIdx.x,
                   head_.gate(position) + threadIdx.x % 16 * 8);
      }
    }
    commit_async_copies();
  }

  __device__ Gates load_gates(int first_position) const {
    Gates gates = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = first_position + 2 * warp_ + i;
      if (is_fresh(position)) gates.token[i] = reinterpret_cast<const uint2*>(head_.gate(position))[lane_];
    }
    return gates;
  }

  // sums += operand * matrix^T, for 16 rows of `matrix`.
  __device__ void multiply(TokenSums& sums, const uint32_t (&operand)[4], const uint16_t* matrix, int stride) const {
    uint32_t rows[4];
    load_matrices(rows, shared_address(matrix + tile_lane_offset(lane_, stride)));
    mma_f16(sums[0], operand, rows[0], rows[1]);
    mma_f16(sums[1], operand, rows[2], rows[3]);
  }

  __device__ float of_token(const float* values, int entry) const {
    return values[entry / 4 * 8 + lane_ % 4 * 2 + entry % 2];
  }

  __device__ void advance(const PreparedChunk& chunk, int position) {
    TokenSums recalled = {};
    TokenSums outputs = {};
#pragma unroll
    for (int step = 0; step < kDeltaHeadSize / 16; ++step) {
      uint32_t state[4];
      to_operand(reinterpret_cast<const TokenSums&>(state_[2 * step]), state);
      multiply(recalled, state, &chunk.heads[1][0][16 * step], kHeadStride);
      multiply(outputs, state, &chunk.heads[0][0][16 * step], kHeadStride);
    }
    uint32_t operand[4];
    load_matrices_transposed(operand, shared_address(&chunk.heads[2][0][16 * warp_] + tile_lane_offset(lane_, kHeadStride)));
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      const float2 values = unpack_f16(operand[entry / 2]);
      const float decay = of_token(chunk.decay_from_start, entry);
      float& sum = recalled[entry / 4][entry % 4];
      sum = fmaf(-decay, sum, entry % 2 == 0 ? values.x : values.y);
      outputs[entry / 4][entry % 4] *= decay;
    }
    to_operand(recalled, operand);
    TokenSums updates = {};
    multiply(updates, operand, chunk.solve[0], kChunkStride);
    to_operand(updates, operand);
    multiply(outputs, operand, chunk.mix[0], kChunkStride);
    if (position + kDeltaChunk <= run_.end) update_state(chunk, updates);
    auto& staged = shared_.outputs[position / kDeltaChunk % 2];
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      staged[entry / 4 * 8 + lane_ % 4 * 2 + entry % 2][16 * warp_ + lane_ / 4 + entry / 2 % 2 * 8] =
          outputs[entry / 4][entry % 4];
    }
    if (position + kDeltaChunk != run_.new_boundary) return;
#pragma unroll
    for (int f = 0; f < kStateFragments; ++f) *stored_state(f) = {state_[f][0], state_[f][1], state_[f][2], state_[f][3]};
  }

  __device__ void update_state(const PreparedChunk& chunk, TokenSums& updates) {
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) updates[entry / 4][entry % 4] *= of_token(chunk.decay_to_end, entry);
    uint32_t operand[4];
    to_operand(updates, operand);
    const float decay = chunk.decay_from_start[kDeltaChunk - 1];
#pragma unroll
    for (int f = 0; f < kStateFragments; f += 2) {
      uint32_t keys[4];
      load_matrices_transposed(keys, shared_address(&chunk.heads[1][lane_ % 16][8 * f + lane_ / 16 * 8]));
#pragma unroll
      for (int i = 0; i < 8; ++i) state_[f + i / 4][i % 4] *= decay;
      mma_f16(state_[f], operand, keys[0], keys[1]);
      mma_f16(state_[f + 1], operand, keys[2], keys[3]);
    }
  }

  // A warp normalises and gates two tokens.
  __device__ void write_outputs(int first_position, const Gates& gates) const {
    constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(128)
    const DeltaArgs& args = head_.args;
    const auto& staged = shared_.outputs[first_position / kDeltaChunk % 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = first_position + 2 * warp_ + i;
      const float4 x = load_four(&staged[2 * warp_ + i][4 * lane_]) * kQueryScale;
      const float scale = inverse_rms(warp_sum(sum_of_squares(x)), kDeltaHeadSize, args.output_norm.epsilon);
      if (!is_fresh(position)) continue;
      Bf16* out = args.out + int64_t{run_.first_row + position - run_.position} * args.out_stride;
      store_four(out + head_.head * kDeltaHeadSize + 4 * lane_, x * scale * norm_weight_ * silu(widen(gates.token[i])));
    }
  }

  const DeltaHead& head_;
  const DeltaRun& run_;
  ScanShared& shared_;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
  const float4 norm_weight_;
  float state_[kStateFragments][4];
};

__global__ void __launch_bounds__(kDeltaThreads, kDeltaBlocksPerSm) delta_scan(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(16) uint8_t shared[];
  const DeltaHead head(args, blockIdx.y);
  DeltaScan scan(head, *reinterpret_cast<ScanShared*>(shared));
  if (head.run.first_record < 0) {
    scan.scan_in_place();
  } else {
    scan.scan_records();
  }
  scan.save_inputs();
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
  auto* to = reinterpret_cast<uint4*>(args.prepared + (int64_t{blockIdx.y} * gridDim.x + head.head) * kDeltaRecordBytes);
  for (int i = threadIdx.x; i < kDeltaRecordBytes / 16; i += kDeltaThreads) to[i] = reinterpret_cast<uint4*>(&chunk)[i];
}

}  // namespace

KernelShape<DeltaArgs> delta_records_kernel() { return {delta_records, kDeltaThreads}; }

KernelShape<DeltaArgs> delta_scan_kernel(bool with_records) {
  constexpr int kInPlaceBytes = offsetof(ScanShared, in_place) + sizeof(InPlace);
  static_assert(kInPlaceBytes <= kMixerSharedBytes && sizeof(ScanShared) <= kLeastSharedBytes);
  return {delta_scan, kDeltaThreads, with_records ? static_cast<int>(sizeof(ScanShared)) : kInPlaceBytes};
}

}  // namespace lockstep::cuda
