// Operations on whole rows, a block for each.
#pragma once

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/moe/tables.h"
#include "backend/cuda/runtime/arguments.h"
#include "backend/step.h"

namespace lockstep::cuda {

struct EmbedArgs {
  uint64_t* stamp = nullptr;
  const uint8_t* weight_tiles = nullptr;
  const RowTerms* row_terms = nullptr;
  int k_tiles = 0;
  const TokenId* tokens = nullptr;
  const TokenId* drawn = nullptr;
  float* residual = nullptr;
};

Kernel<EmbedArgs> embed_kernel(Packing packing);

// The raw sums of a GEMM, [plane][token][stride], and what turns them into values.
struct Partials {
  const float* sums = nullptr;
  int planes = 0;
  int tokens = 0;
  int stride = 0;
  const RowTerms* row_terms = nullptr;
  const float* token_scales = nullptr;
};

struct ExpertOutputs {
  const ExpertChoice* choices = nullptr;  // [token][active + 1]
  int active = 0;
  const Bf16* sorted = nullptr;
  const Bf16* shared = nullptr;
};

struct MixArgs {
  uint64_t* stamp = nullptr;
  ExpertOutputs experts;
  float* branch = nullptr;
  int width = 0;
};

Kernel<MixArgs> mix_kernel();

struct NormalizeArgs {
  uint64_t* stamp = nullptr;
  // At most one of these three is added to the stream first. `update` may be `normalized`.
  Partials partials;
  ExpertOutputs experts;
  const Bf16* update = nullptr;
  float* residual = nullptr;
  int width = 0;
  const float* weight = nullptr;
  float epsilon = 0;
  Bf16* normalized = nullptr;
  float* scales = nullptr;
};

Kernel<NormalizeArgs> normalize_kernel();

struct ReduceArgs {
  uint64_t* stamp = nullptr;
  Partials partials;
  Epilogue epilogue = Epilogue::kActivation;
  void* out = nullptr;
  int out_stride = 0;
  int outputs = 0;
};

Kernel<ReduceArgs> split_k_reduce_kernel();

struct SelectArgs {
  uint64_t* stamp = nullptr;
  const StepOutput* outputs = nullptr;
  const Bf16* rows = nullptr;
  TokenScales token_scales;
  int stride = 0;
  Bf16* selected = nullptr;
  float* selected_scales = nullptr;
};

Kernel<SelectArgs> select_kernel();

struct JoinArgs {
  uint64_t* stamp = nullptr;
  const float* embedded = nullptr;
  const float* source = nullptr;
  const int32_t* source_rows = nullptr;
  int width = 0;
  NormArgs embedding_norm;
  NormArgs source_norm;
  NormArgs hidden_norm;
  Bf16* out = nullptr;
};

Kernel<JoinArgs> join_kernel();

struct WidenArgs {
  uint64_t* stamp = nullptr;
  const Bf16* rows = nullptr;
  TokenScales token_scales;
  int stride = 0;
  float* out = nullptr;
};

Kernel<WidenArgs> widen_kernel();

// Copies units of 16 bytes. With none it only leaves its stamp.
struct CopyArgs {
  uint64_t* stamp = nullptr;
  const void* from = nullptr;
  void* to = nullptr;
  int64_t units = 0;
};

Kernel<CopyArgs> copy_kernel();

// Each thread reads kReadUnits of 16 bytes, to measure memory.
inline constexpr int kReadUnits = 8;

struct ReadArgs {
  uint64_t* stamp = nullptr;
  const void* from = nullptr;
  uint32_t* sink = nullptr;  // keeps the compiler from dropping the loads
};

Kernel<ReadArgs> read_kernel();

}  // namespace lockstep::cuda
