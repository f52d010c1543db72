// The parallel part of delta-rule prefill. A block prepares one chunk for one key head and for its value heads, and
// writes that to the workspace as a record, which the scan consumes. A block mostly waits for memory or for one warp's
// chain of small products, so it is small, and many share an SM.
#include "backend/cuda/delta/inputs.cuh"
#include "backend/cuda/delta/triangles.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRecordWarps = kDeltaRecordHeads;
constexpr int kRecordThreads = 32 * kRecordWarps;

struct HeadShared {
  ChunkRows rows;
  HeadProducts::Workspace products[kRecordWarps];
  float betas[kRecordWarps][kDeltaChunk];
};

struct ChannelShared {
  PreparedChunk<true> chunk;
  ChannelProducts::Workspace products;
  float betas[kDeltaChunk];
};

// One of the warps that make a chunk's rows. It has eight tokens of k or of q.
template <bool kPerChannel>
class RowMaker {
 public:
  // Reads only weights.
  __device__ RowMaker(const DeltaHead<kPerChannel>& head, int warp, int chunk)
      : head_(head),
        part_(warp < kRecordWarps / 2 ? kKeyPart : kQueryPart),
        first_row_(warp * kTokens),
        position_(chunk + first_row_ % kDeltaChunk),
        is_inside_(position_ - kEarlierRows >= head.run.position && position_ + kTokens <= head.run.end),
        convolution_(head, part_) {}

  __device__ void load() {
    const RecentColumn column = recent_column(head_, part_, 4 * lane_);
    if (is_inside_) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) inputs_[i] = column.load_fresh<uint2>(position_ - kEarlierRows + i);
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) inputs_[i] = column.load<uint2>(position_ - kEarlierRows + i);
    }
  }

  // Keys past the run's end are zeros. Queries outside the run are unspecified, as each serves only its own output.
  // Writes to `record` too, unless that is null.
  __device__ void write(ChunkRows& chunk, RecordRows<kPerChannel>* record) const {
    HeadRows& to = part_ == kKeyPart ? chunk.keys : chunk.queries;
#pragma unroll
    for (int first = 0; first < kTokens; first += 4) {
      uint2 rows[4];
      convolution_.apply(reinterpret_cast<const uint2(&)[kEarlierRows + 4]>(inputs_[first]), rows);
      if (part_ == kKeyPart && !is_inside_) replace_unconvolved(position_ + first, rows);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t row = first_row_ + first + i;
        reinterpret_cast<uint2*>(to[row % kDeltaChunk])[lane_] = rows[i];
        if (record != nullptr) reinterpret_cast<uint2*>(&record->at(row, lane_ / 2))[lane_ % 2] = rows[i];
      }
    }
  }

 private:
  static constexpr int kTokens = 2 * kDeltaChunk / kRecordWarps;
  static constexpr int kRows = kEarlierRows + kTokens;

  __device__ void replace_unconvolved(int position, uint2 (&keys)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* kept = reinterpret_cast<const uint2*>(kept_key(head_, position + i));
      if (!head_.is_fresh(position + i)) keys[i] = head_.has(position + i) ? kept[lane_] : uint2{};
    }
  }

  const DeltaHead<kPerChannel>& head_;
  const int part_;
  const uint32_t first_row_;  // of the record
  const int position_;
  const bool is_inside_;  // all that it reads is among the step's rows
  const uint32_t lane_ = threadIdx.x % 32;
  const RowConvolution convolution_;
  uint2 inputs_[kRows];
};

// Last chunk first: L2 still holds the inputs written last, and will then hold the records that the scan reads first.
__device__ int record_number() { return gridDim.y - 1 - blockIdx.y; }

// Gated DeltaNet. Each warp takes a value head, as far as there are any.
__global__ void __launch_bounds__(kRecordThreads, 7) delta_head_records(const __grid_constant__ DeltaArgs args) {
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<HeadShared*>(bytes);
  const int number = record_number();
  const DeltaRecord record = args.records[number];
  const int warp = delta_warp();
  const int key_head = blockIdx.x % args.shape.key_heads;
  const int first_member = blockIdx.x / args.shape.key_heads * kRecordWarps;
  // Blocks differ in the warps that they start from, so that all four of an SM's schedulers get heads.
  const int own_member = first_member + (warp + 2 * (blockIdx.x + blockIdx.y)) % kRecordWarps;
  const bool has_head = own_member < args.group;
  const int member = has_head ? own_member : 0;
  const int index = args.shape.tiled_heads ? member * args.shape.key_heads + key_head : key_head * args.group + member;
  const DeltaHead<false> head(args, record.run, index);
  RowMaker<false> rows(head, warp, record.position);
  ScalarInputs<false> scalars(head);
  wait_then_allow_next(args.stamp);
  rows.load();
  if (has_head) scalars.load(record.position);
  rows.write(shared.rows, first_member == 0 ? &head.recorded_rows(number) : nullptr);
  __syncthreads();
  if (!has_head) return;
  ChunkTerms<false>& terms = head.recorded_terms(number);
  const HeadProducts products(shared.products[warp]);
  scalars.write_betas(shared.betas[warp]);
  products.multiply_decays(scalars.decay(), terms.decays);
  TileSums of_keys;
  TileSums of_queries;
  products.gather<true>(shared.rows, of_keys);
  products.gather<false>(shared.rows, of_queries);
  terms.mix[threadIdx.x % 32] = mix_matrix(of_queries);
  terms.solve[threadIdx.x % 32] = solve_matrix(of_keys, shared.betas[warp]);
}

// Called by two warps.
__device__ void record_rows(RecordRows<true>& record, int first_row, const HeadRows& rows) {
#pragma unroll
  for (int first = 0; first < kDeltaChunk; first += 4) {
    const uint32_t row = first + threadIdx.x / 16;
    const uint32_t unit = threadIdx.x % 16;
    record.at(first_row + row, unit) = reinterpret_cast<const uint4*>(rows[row])[unit];
  }
}

// KDA, in which a key head has one value head. In the end two warps copy the rows, and two make the matrices.
__global__ void __launch_bounds__(kRecordThreads, 6) delta_channel_records(const __grid_constant__ DeltaArgs args) {
  constexpr int kSolveWarp = 2;
  constexpr int kTiles = kHeadTiles / kRecordWarps;
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& shared = *reinterpret_cast<ChannelShared*>(bytes);
  const int number = record_number();
  const DeltaRecord record = args.records[number];
  const DeltaHead<true> head(args, record.run, blockIdx.x);
  const int warp = delta_warp();
  const int lane = threadIdx.x % 32;
  RowMaker<true> rows(head, warp, record.position);
  ChannelInputs<true, kTiles> channels(head, kTiles * warp);
  ScalarInputs<true> scalars(head);
  wait_then_allow_next(args.stamp);
  rows.load();
  if (warp == kSolveWarp) scalars.load(record.position);
  channels.load(record.position);
  rows.write(shared.chunk.rows, nullptr);
  if (warp == kSolveWarp) scalars.write_betas(shared.betas);
  __syncthreads();
  const ChannelProducts products(shared.products);
  channels.multiply(products, shared.chunk);
  __syncthreads();
  ChunkTerms<true>& terms = head.recorded_terms(number);
  if (warp < kSolveWarp) {
    RecordRows<true>& to = head.recorded_rows(number);
    record_rows(to, 0, shared.chunk.rows.keys);
    record_rows(to, to.kQueries, shared.chunk.rows.queries);
    record_rows(to, to.kAbsorbed, shared.chunk.keys_to_end);
    if (warp == 0) terms.decays.whole[lane / 4][lane % 4] = shared.chunk.terms.decays.whole[lane / 4][lane % 4];
    return;
  }
  TileSums sums;
  products.gather<true>(shared.chunk.rows, sums);
  if (warp == kSolveWarp) {
    terms.solve[lane] = solve_matrix(sums, shared.betas);
  } else {
    terms.mix[lane] = mix_matrix(sums);
  }
}

}  // namespace

KernelShape<DeltaArgs> delta_records_kernel(bool per_channel) {
  if (per_channel) return {delta_channel_records, kRecordThreads, sizeof(ChannelShared)};
  return {delta_head_records, kRecordThreads, sizeof(HeadShared)};
}

}  // namespace lockstep::cuda
