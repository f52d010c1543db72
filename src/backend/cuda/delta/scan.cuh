// The sequential part of delta-rule prefill: carries one head's state through a run's prepared chunks, first to last.
//
// A cluster of two blocks takes a head. In each block, four state warps hold half of the value columns, one warp for
// each tensor core, and convolve those columns of v. The output norm needs whole rows, so they send the outputs of a
// chunk's first eight tokens to block 0 and of the last eight to block 1, through distributed shared memory. There
// four writer warps take the chunks in turn: they normalise, gate and store, and request a later chunk's inputs.
//
// Without clusters one block takes the head, with all eight state warps, and its writers finish both halves of a chunk.
#pragma once

#include "backend/cuda/delta/inputs.cuh"
#include "backend/cuda/delta/outputs.cuh"
#include "backend/cuda/delta/state.cuh"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {

inline constexpr int kScanBlocks = kIsAmpere ? 1 : kDeltaClusterBlocks;
inline constexpr int kStateWarps = kHeadTiles / kScanBlocks;
inline constexpr int kWriters = 4;
constexpr int scan_threads(int blocks) { return 32 * (kHeadTiles / blocks + kWriters); }
inline constexpr int kScanThreads = scan_threads(kScanBlocks);
inline constexpr int kBlockColumns = kDeltaHeadSize / kScanBlocks;
inline constexpr int kRowLanes = kBlockColumns / 8;   // that move a row of the block's values
inline constexpr int kBlockHalves = 2 / kScanBlocks;  // of a chunk's tokens
inline constexpr int kSentBytes = 8 * kDeltaHeadSize * 2;

// The swizzle needs this alignment.
template <bool kPerChannel>
struct alignas(1024) ScanStage {
  RecordRows<kPerChannel> rows;
  ChunkTerms<kPerChannel> terms;
  ValueWindow<kBlockColumns> values;
};

// In shared memory, the ring of stages follows this, and the ring of output buffers follows that.
struct alignas(1024) ScanBarriers {
  uint64_t stage_filled[kMostDeltaStages];
  uint64_t outputs_sent[delta_output_buffers(kMostDeltaStages)];
};

// A writer requests chunk n + stages - 1 only once it has all outputs of chunk n and is done with its earlier ones. So
// no state warp can be this many chunks ahead of either block's writers, and the buffers need no "empty" barrier.
static_assert(delta_output_buffers(kMostDeltaStages) == 2 * (kMostDeltaStages - 1) + kWriters);
template <bool kPerChannel>
inline constexpr int kLeastScanBytes = sizeof(ScanBarriers) +
                                       sizeof(ScanStage<kPerChannel>) + kWriters* kBlockHalves * sizeof(StagedOutputs);
static_assert(kLeastScanBytes<false> == delta_scan_bytes(false, 1, kScanBlocks) &&
              kLeastScanBytes<true> == delta_scan_bytes(true, 1, kScanBlocks));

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

// So a scanned run absorbs a chunk for good, and all that it leaves in the ring comes from the step's rows.
static_assert(kDeltaRingRows <= kMostDecodedRows);

// The thread arrives once its earlier async_copy calls are complete.
__device__ inline void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// What both roles of a block share.
template <bool kPerChannel>
class ScanBlock {
 public:
  // Called by the whole cluster.
  __device__ ScanBlock(const DeltaArgs& args, uint8_t* memory)
      : head(args, args.runs[blockIdx.y], blockIdx.x / kScanBlocks),
        barriers(*reinterpret_cast<ScanBarriers*>(memory)),
        chunks(ceil_div(head.run.end - head.run.old_boundary, kDeltaChunk)) {
    if (threadIdx.x < args.output_buffers) {
      barrier_init(shared_address(&barriers.outputs_sent[threadIdx.x]), kScanBlocks > 1 ? 1 : kStateWarps);
    }
    if (threadIdx.x < kMostDeltaStages) barrier_init(shared_address(&barriers.stage_filled[threadIdx.x]), 1 + 32);
    fence_async_proxy();
    if constexpr (kScanBlocks > 1) {
      sync_cluster_threads();
    } else {
      __syncthreads();
    }
  }

  __device__ ScanStage<kPerChannel>& stage(int place) const {
    return reinterpret_cast<ScanStage<kPerChannel>*>(&barriers + 1)[place];
  }
  __device__ StagedOutputs& outputs(int buffer, int half = 0) const {
    return reinterpret_cast<StagedOutputs*>(&stage(head.args.stages))[buffer * kBlockHalves + half];
  }

  const DeltaHead<kPerChannel> head;
  ScanBarriers& barriers;
  const uint32_t chunks;
  const int rank = blockIdx.x % kScanBlocks;
};

// All of a state warp's work but its two large products, which mma_scan.cu and wgmma_scan.cu make in their own ways.
template <bool kPerChannel>
class StateCarrier {
 public:
  // Ends with the wait for the previous kernel.
  __device__ StateCarrier(const ScanBlock<kPerChannel>& block, int warp, TileSums (&state)[kHeadTiles])
      : block_(block), head_(block.head), warp_(warp), own_(block.rank * kStateWarps + warp) {
    convolution_.load_taps(head_, own_);
    load_state(state);
    if constexpr (kScanBlocks > 1) {
#pragma unroll
      for (int rank = 0; rank < kScanBlocks; ++rank) {
        places_[rank] = address_in_block(shared_address(staged_place(block.outputs(0), own_)), rank);
        barriers_[rank] = address_in_block(shared_address(block.barriers.outputs_sent), rank);
      }
    }
    wait_for_previous_kernel(head_.args.stamp);
  }

  // Whether the next chunk has arrived. Asking early hides the question's latency.
  __device__ bool has_arrived() const { return barrier_test(filled(), stage_.parity); }

  // Moves on to the next chunk, and convolves its values.
  __device__ ScanStage<kPerChannel>& receive(bool has_arrived, TileSums& values) {
    if (!has_arrived) barrier_wait(filled(), stage_.parity);
    ScanStage<kPerChannel>& stage = block_.stage(stage_.index);
    convolution_.apply(stage.values, 16 * warp_, values);
    stage_.advance(1, head_.args.stages);
    return stage;
  }

  // Calls carry(index) for each chunk: first up to the state that the slot keeps, and then for the rest. So the code
  // that stores is not in the inner loop, where a lone warp would pay for each jump over it.
  template <class Carry>
  __device__ void run(const TileSums (&state)[kHeadTiles], Carry carry) const {
    uint32_t first = 0;
    uint32_t end = (head_.run.new_boundary - head_.run.old_boundary) / kDeltaChunk;
#pragma unroll 1
    while (first < end) {
#pragma unroll 1
      for (uint32_t index = first; index < end; ++index) carry(index);
      if (first == 0) store_state(state);
      first = end;
      end = block_.chunks;
    }
    keep_values();
  }

  __device__ void send(const ChunkStep<kPerChannel>& step) {
    uint2 halves[2];
    step.round_outputs(halves);
    if constexpr (kScanBlocks > 1) {
#pragma unroll
      for (int rank = 0; rank < kScanBlocks; ++rank) {
        send_to_block(places_[rank] + buffer_.index * sizeof(StagedOutputs), halves[rank],
                      barriers_[rank] + buffer_.index * sizeof(uint64_t));
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) *staged_place(block_.outputs(buffer_.index, half), own_) = halves[half];
      __syncwarp();
      if (lane_ == 0) barrier_arrive(shared_address(&block_.barriers.outputs_sent[buffer_.index]));
    }
    buffer_.advance(1, head_.args.output_buffers);
  }

 private:
  __device__ uint32_t filled() const { return shared_address(&block_.barriers.stage_filled[stage_.index]); }

  __device__ void store_state(const TileSums (&state)[kHeadTiles]) const {
    SlotHead<kPerChannel>& slot = head_.slot();
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const StoredTile stored = StoredTile::of(state[tile]);
      __stcs(&slot.rounded[own_][tile][lane_], stored.rounded);
      __stcs(&slot.remainders[own_][tile][lane_], stored.remainders);
    }
  }

  // After the last chunk, when the old v of this block's columns has been read from the ring.
  __device__ void keep_values() const {
    const auto values = value_column(head_, block_.rank * kBlockColumns + lane_ % kRowLanes * 8);
#pragma unroll 1
    for (int position = head_.first_kept() + threadIdx.x / kRowLanes; position < head_.run.end;
         position += 32 * kStateWarps / kRowLanes) {
      values.keep(position, values.template load_fresh<uint4>(position));
    }
  }

  __device__ void load_state(TileSums (&state)[kHeadTiles]) const {
    if (head_.run.old_boundary == 0) return;
    const SlotHead<kPerChannel>& slot = head_.slot();
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const StoredTile stored{__ldcs(&slot.rounded[own_][tile][lane_]), __ldcs(&slot.remainders[own_][tile][lane_])};
      stored.expand(state[tile]);
    }
  }

  const ScanBlock<kPerChannel>& block_;
  const DeltaHead<kPerChannel>& head_;
  const int warp_;
  const int own_;  // the tile of value columns
  const int lane_ = threadIdx.x % 32;
  ValueConvolution convolution_;
  uint32_t places_[kScanBlocks];
  uint32_t barriers_[kScanBlocks];
  Turn stage_;
  Turn buffer_;
};

template <bool kPerChannel>
class ScanWriter {
 public:
  __device__ explicit ScanWriter(const ScanBlock<kPerChannel>& block)
      : block_(block), head_(block.head), chunks_(block.chunks), rank_(block.rank) {}

  __device__ void run(int writer) const {
    using Outputs = DeltaOutputs<kPerChannel, 4>;
    constexpr int kAtOnce = 32 / Outputs::kTokenLanes;
    constexpr int kTurns = 8 * kBlockHalves / kAtOnce;
    Outputs outputs(head_);
    const int token = lane_ / Outputs::kTokenLanes;
    const int ahead = head_.args.stages - 1;
    wait_then_allow_next(nullptr);
#pragma unroll 1
    for (int index = writer; index < ahead; index += kWriters) request_chunk(index);
    keep_inputs(rank_ * kWriters + writer);
    outputs.load_weights();
    Turn buffer{writer};
#pragma unroll 1
    for (uint32_t index = writer; index < chunks_; index += kWriters) {
      const int position = head_.run.old_boundary + index * kDeltaChunk + 8 * rank_ + token;
      typename Outputs::Values gates[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) gates[turn] = outputs.load_gates(position + turn * kAtOnce);
      const uint32_t sent = shared_address(&block_.barriers.outputs_sent[buffer.index]);
      if (kScanBlocks > 1 && lane_ == 0) barrier_expect(sent, kSentBytes);
      barrier_wait(sent, buffer.parity);
      // These outputs were made from a state that had absorbed the previous chunk, so its stage has been read.
      request_chunk(index + ahead);
      typename Outputs::Values results[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const StagedOutputs& staged = block_.outputs(buffer.index, turn * kAtOnce / 8);
        results[turn] = outputs.finish(staged[token + turn * kAtOnce % 8], gates[turn]);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) outputs.store(position + turn * kAtOnce, results[turn]);
      buffer.advance(kWriters, head_.args.output_buffers);
    }
  }

 private:
  // Called by a whole warp.
  __device__ void request_chunk(uint32_t index) const {
    if (index >= chunks_) return;
    const uint32_t place = index % head_.args.stages;
    ScanStage<kPerChannel>& stage = block_.stage(place);
    const uint32_t filled = shared_address(&block_.barriers.stage_filled[place]);
    if (lane_ < kFillingLanes) {
      const int record = head_.run.first_record + index;
      begin_fill(filled, sizeof(stage.rows) + sizeof(stage.terms));
      fill_bytes(shared_address(&stage.rows), &head_.recorded_rows(record), sizeof(stage.rows), filled);
      fill_bytes(shared_address(&stage.terms), &head_.recorded_terms(record), sizeof(stage.terms), filled);
      end_fill(filled);
    }
    const int column = lane_ % kRowLanes * 8;
    const auto values = value_column(head_, rank_ * kBlockColumns + column);
    const int first = head_.run.old_boundary + index * kDeltaChunk - kEarlierRows;
    const auto each_row = [&](auto request) {
#pragma unroll
      for (int base = 0; base < kEarlierRows + kDeltaChunk; base += 32 / kRowLanes) {
        const int row = base + lane_ / kRowLanes;
        if (row < kEarlierRows + kDeltaChunk) request(&stage.values[row][column], first + row);
      }
    };
    if (first >= head_.run.position && first + kEarlierRows + kDeltaChunk <= head_.run.end) {
      each_row([&](Bf16* to, int position) { async_copy(shared_address(to), values.in_step(position)); });
    } else {
      each_row(
          [&](Bf16* to, int position) { async_copy(shared_address(to), values.at(position), head_.has(position)); });
    }
    barrier_arrive_after_copies(filled);
  }

  // Called by the writers of both blocks, for what only the records kernel has read. The run is so long that all of
  // this comes from the step's rows.
  __device__ void keep_inputs(int writer) const {
    constexpr int kAll = kScanBlocks * kWriters;
    const int end = head_.run.end;
    const int first = head_.run.new_boundary;
    const RecentColumn recent = recent_column(head_, lane_ / 16, lane_ % 16 * 8);
#pragma unroll 1
    for (int position = end - kDeltaRecentRows + writer; position < end; position += kAll) {
      recent.keep(position, recent.load_fresh<uint4>(position));
    }
    if (const int position = first + lane_; writer >= kAll - 2 && position < end) {
      const ScalarColumn scalars = scalar_column(head_, writer == kAll - 1);
      scalars.keep(position, scalars.load_fresh<Bf16>(position));
    }
#pragma unroll 1
    for (int position = first + writer; position < end; position += kAll) {
      const RowConvolution convolution(head_, kKeyPart);
      const RecentColumn keys = recent_column(head_, kKeyPart, 4 * lane_);
      uint2 inputs[kConvTaps];
#pragma unroll
      for (int i = 0; i < kConvTaps; ++i) inputs[i] = keys.load_fresh<uint2>(position - kEarlierRows + i);
      if constexpr (kPerChannel) {
        const RingColumn<true> decays = decay_column(head_, 4 * lane_);
        decays.keep(position, decays.load_fresh<uint2>(position));
      }
      reinterpret_cast<uint2*>(kept_key(head_, position))[lane_] = convolution.apply(inputs);
    }
  }

  const ScanBlock<kPerChannel>& block_;
  const DeltaHead<kPerChannel>& head_;
  const uint32_t chunks_;
  const int rank_;
  const int lane_ = threadIdx.x % 32;
};

}  // namespace lockstep::cuda
