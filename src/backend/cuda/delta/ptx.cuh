// The PTX instructions that only the delta rule uses.
#pragma once

#include <cstdint>

namespace lockstep::cuda {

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

// An 8x8 matrix of 16-bit values, of which lane l holds two in row l / 4.
__device__ inline uint32_t transposed_matrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

__device__ inline void store_four_matrices(uint32_t address, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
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
