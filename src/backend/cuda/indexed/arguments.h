// The arguments of the kernels of indexed GQA.
#pragma once

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/indexed/plan.h"
#include "backend/cuda/runtime/row_places.h"

namespace lockstep::cuda {

struct IndexedArgs {
  uint64_t* stamp = nullptr;
  // Its projected queries start whole projected rows. Its rotated ones are [heads | the indexer's heads].
  AttentionArgs attention;
  IndexerShape indexer;
  NormArgs index_query_norm;
  NormArgs index_key_norm;
  int rotated_stride = 0;
  int pools_offset = 0;
  const RowPlace* places = nullptr;
  const IndexItem* index_items = nullptr;
  uint32_t* ranks = nullptr;
  const int32_t* lists = nullptr;
  int split_blocks = 1;
};

// A warp for each query head, KV head and head of the indexer, and one for its key. The grid is (tokens, blocks).
inline constexpr int kIndexedInputWarps = 8;
KernelShape<IndexedArgs> indexed_inputs_kernel();
// A block for each item.
KernelShape<IndexedArgs> indexed_scores_kernel(int index_size);
// The grid is (tokens, tiles * split_blocks).
KernelShape<IndexedArgs> indexed_attention_kernel(int head_size);
// The grid is (tokens, heads).
KernelShape<IndexedArgs> indexed_reduce_kernel(int head_size);

}  // namespace lockstep::cuda
