// The arguments of the kernels of gated residual streams, and of the n-grams that are added to them.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/runtime/row_places.h"

namespace lockstep::cuda {

// A block takes one stream of one token, so grids are (tokens, kStreams). A thread holds so many runs of four columns.
inline constexpr int kStreamPieces = 4;
inline constexpr int kMostStreamThreads = 1024;
constexpr int stream_threads(int width) { return round_up(ceil_div(width, 4 * kStreamPieces), 32); }

// Where the new streams go, and their normed form.
struct StreamTarget {
  float* streams = nullptr;
  int width = 0;  // of one
  NormArgs norm;
  Bf16* normed = nullptr;
};

struct StartStreamsArgs {
  uint64_t* stamp = nullptr;
  const float* parts[kStreams] = {};  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
  const float* common = nullptr;      // may be null
  StreamTarget target;
};
Kernel<StartStreamsArgs> start_streams_kernel();

struct AddToStreamsArgs {
  uint64_t* stamp = nullptr;
  const float* branch = nullptr;
  const Bf16* logits = nullptr;
  int logit_stride = 0;
  StreamTarget target;
};
Kernel<AddToStreamsArgs> add_to_streams_kernel();

// The grid is (tokens, 2): the embedding, and the stream.
struct DraftStreamArgs {
  uint64_t* stamp = nullptr;
  const float* embedded = nullptr;
  const float* source = nullptr;  // at the stream, as is its norm
  const int32_t* source_rows = nullptr;
  int width = 0;
  NormArgs embedding_norm;
  NormArgs source_norm;
  Bf16* left = nullptr;
  Bf16* right = nullptr;
  int out_stride = 0;
};
Kernel<DraftStreamArgs> draft_stream_kernel();

// Four warps, one for each stream, take half of a strip of 32 columns. The grid is (sets of halves, any).
inline constexpr int kBlendHalfThreads = 32 * kStreams;
inline constexpr int kBlendHalfColumns = 16;
inline constexpr int kBlendTokens = 16;
struct BlendArgs {
  uint64_t* stamp = nullptr;
  const Bf16* weights = nullptr;  // as gemm/block_diagonal packs them
  int rank = 0;
  const Bf16* low = nullptr;
  int low_stride = 0;
  const Bf16* normed = nullptr;
  int width = 0;
  int tokens = 0;
  float* blended = nullptr;  // may be null
  Bf16* input = nullptr;
  float* input_scales = nullptr;
};
Kernel<BlendArgs> blend_kernel(int rank);

// A layer's part of a slot is [ring rows][kStreams * width] inputs of the convolution in BF16, then a ring of tokens.
struct NgramState {
  uint8_t* layer = nullptr;  // in slot 0
  int64_t slot_bytes = 0;
  int ring_rows = 0;
  int order = 0;
  int width = 0;
  const RowPlace* places = nullptr;
};

// One block.
struct NgramTokensArgs {
  uint64_t* stamp = nullptr;
  NgramState state;
  const TokenId* tokens = nullptr;
  const TokenId* drawn = nullptr;
  int rows = 0;
  TokenId boundary = 0;
  int32_t* request = nullptr;  // on the host: the number of rows, then each row's n-gram
};
Kernel<NgramTokensArgs> ngram_tokens_kernel();

// A block for each row.
struct NgramFetchArgs {
  uint64_t* stamp = nullptr;
  const Bf16* answer = nullptr;  // on the host
  Bf16* out = nullptr;
  int stride = 0;
};
Kernel<NgramFetchArgs> ngram_fetch_kernel();

struct NgramArgs {
  uint64_t* stamp = nullptr;
  NgramState state;
  const Bf16* projected = nullptr;
  NormArgs key_norm;
  NormArgs conv_norm;
  const float* taps = nullptr;
  Bf16* inputs = nullptr;  // of the convolution, for the step's rows
  StreamTarget target;     // its normed rows come as the queries
};
// In this order.
Kernel<NgramArgs> ngram_gate_kernel();
Kernel<NgramArgs> ngram_convolve_kernel();
Kernel<NgramArgs> ngram_keep_kernel();

}  // namespace lockstep::cuda
