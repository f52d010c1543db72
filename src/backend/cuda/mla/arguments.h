// The arguments of MLA, and of the indexer that chooses what sparse MLA reads.
#pragma once

#include <cuda.h>

#include "backend/cuda/mla/plan.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

template <class T>
struct StridedRows {
  T* values = nullptr;
  int stride = 0;

  LOCKSTEP_HOST_DEVICE T* operator[](int row) const { return values + int64_t{row} * stride; }
};

struct LatentArgs {
  CUtensorMap block_map;  // the cached keys, a block at a time
  CUtensorMap pool_map;   // and a pool at a time
  uint64_t* stamp = nullptr;
  LatentShape shape;
  NormArgs latent_norm;
  NormArgs index_norm;
  const float* index_bias = nullptr;
  const float* pool_bias = nullptr;
  StridedRows<const Bf16> queries;
  StridedRows<const Bf16> absorbed;
  StridedRows<const Bf16> keys;
  StridedRows<Bf16> out;
  uint8_t* layer = nullptr;  // in page 0
  int64_t page_bytes = 0;
  const int32_t* pages = nullptr;
  int32_t* lists = nullptr;
  uint32_t* ranks = nullptr;  // the indexer's scores, as integers in the same order
  float* partials = nullptr;
  int stages = 0;  // of the mma.sync kernel's ring

  // One for each block of the kernel that is launched.
  const LatentToken* tokens = nullptr;
  const IndexItem* index_items = nullptr;
  const IndexChoice* choices = nullptr;
  const LatentItem* items = nullptr;
};

KernelShape<LatentArgs> latent_inputs_kernel();
KernelShape<LatentArgs> index_scores_kernel();
KernelShape<LatentArgs> index_top_k_kernel();

int mma_mla_stages(int shared_limit);
KernelShape<LatentArgs> mma_mla_kernel(int shared_size, int stages);
KernelShape<LatentArgs> wgmma_mla_kernel(int shared_size);

// The grid is (tiles, kMlaReduceBlocks * rows).
inline constexpr int kMlaReduceBlocks = 4;
KernelShape<LatentArgs> mla_reduce_kernel();

}  // namespace lockstep::cuda
