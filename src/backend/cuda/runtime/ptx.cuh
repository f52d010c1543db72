// Named wrappers of the PTX instructions that the kernels use. On Ampere and Ada, hints do nothing and small
// instructions have a substitute. TMA and clusters have none here: stage_fill.cuh loads with or without TMA.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backend/cuda/runtime/target.cuh"

namespace lockstep::cuda {

inline constexpr uint32_t kFullWarp = 0xffffffff;

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Programmatic dependent launch: once every block has allowed it, the next kernel may start. Until its own wait
// returns, a kernel may read only weights, the step descriptor and what earlier steps wrote, and may write nothing.
__device__ inline void allow_next_kernel() {
  if constexpr (!kIsAmpere) asm volatile("griddepcontrol.launch_dependents;");
}

__device__ inline void wait_for_previous_kernel() {
  if constexpr (!kIsAmpere) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Notes the time if the step is being profiled.
__device__ inline void leave_stamp(uint64_t* stamp, int thread = 0) {
  if (stamp != nullptr && threadIdx.x == thread && (blockIdx.x | blockIdx.y) == 0) {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    *stamp = now;
  }
}

__device__ inline void wait_for_previous_kernel(uint64_t* stamp) {
  wait_for_previous_kernel();
  leave_stamp(stamp);
}

// For a short kernel between two GEMMs: lets the second start to load its weights once the first has ended.
__device__ inline void wait_then_allow_next(uint64_t* stamp) {
  wait_for_previous_kernel(stamp);
  allow_next_kernel();
}

// A named barrier. Warps may reach it from different places in the code, which bar.sync does not allow.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void arrive_threads(int barrier, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Called by whole blocks. Tells the last of `blocks` that the others' writes can be read, and clears the counter.
__device__ inline bool last_to_arrive(int32_t* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    uint32_t earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    last = earlier == blocks - 1;
  }
  return __syncthreads_or(last) != 0;
}

// Makes ordinary shared-memory writes visible to TMA and wgmma.
__device__ inline void fence_async_proxy() {
  if constexpr (!kIsAmpere) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory.
__device__ inline void fence_global_async_proxy() {
  if constexpr (!kIsAmpere) asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier, int arrivals = 1) {
  if constexpr (kIsAmpere) {
    // An arrival with a count may not be the one that completes the phase.
    if (arrivals > 1) {
      asm volatile("mbarrier.arrive.noComplete.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(arrivals - 1)
                   : "memory");
    }
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  } else {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }
}

// An mbarrier arrival can overtake the warp's earlier loads from shared memory, and TMA would then overwrite what they
// have yet to read. So lane 0 arrives only once it has `dependency`, a word computed from all those loads. The mask is
// always zero, but the compiler cannot know that.
__device__ inline void barrier_arrive_after(uint32_t dependency, uint32_t barrier, int arrivals = 1) {
  const uint32_t unknown_zero = gridDim.z - 1;
  if ((dependency & unknown_zero) == threadIdx.x % 32) barrier_arrive(barrier, arrivals);
}

__device__ inline void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, uint32_t parity) {
  if constexpr (kIsAmpere) {
    asm volatile("{.reg .pred done; again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 :
                 : "r"(barrier), "r"(parity)
                 : "memory");
  } else {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
                 :
                 : "r"(barrier), "r"(parity)
                 : "memory");
  }
}

// As barrier_wait, but does not wait.
__device__ inline bool barrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t is_done;
  asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done;}"
               : "=r"(is_done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return is_done != 0;
}

// L2 policies: weights that one block reads once should not push out activations.
__device__ inline uint64_t l2_policy(bool read_once) {
  uint64_t first;
  uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  if constexpr (!kIsAmpere) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

__device__ inline void prefetch_to_l2(const void* address, int bytes) {
  if constexpr (!kIsAmpere) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
  }
}

__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, uint64_t policy, int x, int y,
                                int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(to),
      "l"(&map), "r"(barrier), "l"(policy), "r"(x), "r"(y), "r"(z)
      : "memory");
}

__device__ inline void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];" ::
          "r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

__device__ inline void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ inline void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
               : "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, uint32_t from, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(&map), "r"(from),
               "r"(x), "r"(y)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ inline void wait_for_tma_store_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ inline void wait_for_tma_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Copies 16 bytes, or writes zeros when `live` is false.
__device__ inline void async_copy(uint32_t to, const void* from, bool live = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(live ? 16 : 0) : "memory");
}

// The same, but only if it `copies`, and with no branch.
__device__ inline void async_copy_if(bool copies, uint32_t to, const void* from, bool live = true) {
  asm volatile(
      "{.reg .pred copies, zeros; setp.ne.b32 copies, %2, 0; setp.eq.b32 zeros, %3, 0;"
      "@copies cp.async.cg.shared.global [%0], [%1], 16, zeros;}" ::"r"(to),
      "l"(from), "r"(copies ? 1 : 0), "r"(live ? 1 : 0)
      : "memory");
}

__device__ inline void wait_for_all_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
__device__ inline void commit_async_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending committed groups.
template <int kPending = 0>
__device__ inline void wait_for_async_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit values; lane l names row l % 8 of matrix l / 8.
__device__ inline void load_matrices(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

__device__ inline void store_matrices_transposed(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// Where a lane points to load a 16x16 tile as matrices (rows 0-7 | 8-15) x (columns 0-7, 8-15), in 16-bit elements.
__device__ inline int tile_lane_offset(int lane, int row_stride) {
  return (lane / 16 * 8 + lane % 8) * row_stride + lane / 8 % 2 * 8;
}

__device__ inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// (value & mask) | bits in one instruction, which the compiler does not find when both are constants.
__device__ inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

__device__ inline float fast_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline uint32_t multiply_f16(uint32_t left_pair, uint32_t right_pair) {
  uint32_t pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(left_pair), "r"(right_pair));
  return pair;
}

__device__ inline uint32_t multiply_bf16(uint32_t left_pair, uint32_t right_pair) {
  uint32_t pair;
  if constexpr (kIsAmpere) {
    constexpr uint32_t kNegativeZeros = 0x80008000;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(left_pair), "r"(right_pair), "r"(kNegativeZeros));
  } else {
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(left_pair), "r"(right_pair));
  }
  return pair;
}

// Limits a value to a range around zero. A NaN stays one.
__device__ inline float clamp_magnitude(float value, float limit) {
  float result;
  if constexpr (kIsAmpere) {
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(result) : "f"(-limit));
  } else {
    asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(limit));
  }
  return result;
}

// An 8x8 matrix of 16-bit values, of which lane l holds two in row l / 4.
__device__ inline uint32_t transposed_matrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

__device__ inline void store_four_matrices(uint32_t address, const uint32_t (&r)[4]) {
  if constexpr (kIsAmpere) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t row = __shfl_sync(kFullWarp, address, 8 * i + lane / 4);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(row + lane % 4 * 4), "r"(r[i]) : "memory");
    }
    __syncwarp();
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

__device__ inline void sync_cluster_threads() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
__device__ inline uint32_t address_in_block(uint32_t address, int rank) {
  uint32_t result;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address), "r"(rank));
  return result;
}

// Stores to a block of the cluster, and counts the bytes at a barrier there. The sender does not wait.
__device__ inline void send_to_block(uint32_t address, uint2 words, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(address),
               "r"(words.x), "r"(words.y), "r"(barrier)
               : "memory");
}

}  // namespace lockstep::cuda
