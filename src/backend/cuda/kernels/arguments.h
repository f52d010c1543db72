// What the host passes to each kernel, and where it finds the kernels. This header is plain C++.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "backend/cuda/plan/cache_layout.h"
#include "backend/cuda/plan/expert_plan.h"
#include "backend/cuda/plan/mixer_plan.h"
#include "backend/cuda/plan/product_plan.h"
#include "formats/matrix_view.h"

namespace lockstep::cuda {

using Bf16 = uint16_t;

template <class Args>
using Kernel = void (*)(Args);

template <class Args>
struct KernelShape {
  Kernel<Args> kernel = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

// ---- Products ----

inline constexpr int kNormGroup = 16;

// Normalised rows hold x * weight. The product that reads them applies 1 / rms, which is ready or is to be made
// from sums of squares. With neither, the factor is 1.
struct TokenScales {
  const float* ready = nullptr;
  const float* square_sums = nullptr;
  int groups = 0;
  float epsilon = 0;
};

// The parts of one matrix that differ in packing are separate launches, which for few tokens run side by side.
enum class Overlap : uint8_t {
  kNone,
  kLeads,    // lets the next kernel start only once its own inputs are ready
  kFollows,  // so needs no wait for them, and waits for its leader before it ends
};

// For a product with an expert for each tile of tokens. The kernel before it writes both.
struct ProductGroups {
  const ExpertTile* tiles = nullptr;
  const int32_t* count = nullptr;
};

struct ProductArgs {
  CUtensorMap weights;
  CUtensorMap inputs;
  CUtensorMap staged_out;  // the wide kernel's BF16 output
  uint64_t* stamp = nullptr;
  uint64_t* trace = nullptr;  // TUNING
  const RowTerms* row_terms = nullptr;  // padded to a whole block of row tiles
  TokenScales token_scales;
  Finish finish = Finish::kActivation;
  Overlap overlap = Overlap::kNone;
  void* out = nullptr;
  int out_stride = 0;
  int outputs = 0;
  float* stream = nullptr;
  const float* norm_weight = nullptr;
  float* square_sums = nullptr;
  int tokens = 0;
  ProductGroups groups;
  ProductShape shape;
  ProductPlan plan;
};

Kernel<ProductArgs> narrow_product_kernel(Packing packing, int tile_tokens);
Kernel<ProductArgs> wide_product_kernel(Packing packing, int tile_tokens);

// ---- Packing ----

// Rows [first_row, first_row + view.rows) of a packed matrix, as they lie in a file. `view` points to device memory.
struct PackSource {
  MatrixView view;
  int first_row = 0;
  int scale_row_skew = 0;  // rows of the first block of scales that lie before the view
};

struct PackArgs {
  uint64_t* stamp = nullptr;
  PackSource sources[kMaxPackSources];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
  int source_count = 0;
  bool gated = false;  // two sources, whose first_row counts rows of their own
  uint8_t* slabs = nullptr;
  int first_row_tile = 0;
  int slabs_per_tile = 0;
};

// A warp packs one slab; the grid is (slabs / kPackWarps, row tiles).
inline constexpr int kPackWarps = 4;
Kernel<PackArgs> pack_kernel(Packing packing);

// ---- Operations on whole rows, a block for each ----

struct EmbedArgs {
  uint64_t* stamp = nullptr;
  const uint8_t* slabs = nullptr;
  const RowTerms* row_terms = nullptr;
  int slabs_per_tile = 0;
  const TokenId* tokens = nullptr;
  const TokenId* drawn = nullptr;
  float* stream = nullptr;
};

Kernel<EmbedArgs> embed_kernel(Packing packing);

// The raw sums of a product, [plane][token][stride], and what turns them into values.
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

struct NormalizeArgs {
  uint64_t* stamp = nullptr;
  // At most one of these three is added to the stream first. `update` may be `normalized`.
  Partials partials;
  ExpertOutputs experts;
  const Bf16* update = nullptr;
  float* stream = nullptr;
  int width = 0;
  const float* weight = nullptr;
  float epsilon = 0;
  Bf16* normalized = nullptr;
  float* scales = nullptr;
};

Kernel<NormalizeArgs> normalize_kernel();

struct FoldArgs {
  uint64_t* stamp = nullptr;
  Partials partials;
  Finish finish = Finish::kActivation;
  void* out = nullptr;
  int out_stride = 0;
  int outputs = 0;
};

Kernel<FoldArgs> fold_kernel();

// gate = silu(gate) * up
struct GateArgs {
  uint64_t* stamp = nullptr;
  Bf16* gate = nullptr;
  const Bf16* up = nullptr;
  int stride = 0;
};

Kernel<GateArgs> gate_kernel();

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

struct NormArgs {
  const float* weight = nullptr;
  float epsilon = 0;
};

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

// ---- Attention ----

struct AttentionArgs {
  uint64_t* stamp = nullptr;
  AttentionShape shape;
  KvType kv_type = KvType::k16Bit;
  NormArgs query_norm;
  NormArgs key_norm;
  const float* frequencies = nullptr;
  const Bf16* projected = nullptr;
  int projected_stride = 0;
  Bf16* out = nullptr;  // holds a long run's rotated queries until its results replace them
  int out_stride = 0;
  uint8_t* layer = nullptr;  // in page 0
  int64_t page_bytes = 0;
  const int32_t* pages = nullptr;
  const AttentionItem* items = nullptr;
  const AttentionToken* tokens = nullptr;
  float* partials = nullptr;
  int32_t* counters = nullptr;  // zero between launches
};

// The grid is (items * key heads).
KernelShape<AttentionArgs> attention_kernel(int head_size, int tile_rows, const Machine& machine);
// The grid is (tokens).
KernelShape<AttentionArgs> attention_inputs_kernel(int head_size);

// ---- The delta rule ----

inline constexpr int kDeltaRecordBytes = 14720;

struct DeltaArgs {
  uint64_t* stamp = nullptr;
  DeltaShape shape;
  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* decay_bias = nullptr;
  NormArgs output_norm;
  const Bf16* projected = nullptr;
  int projected_stride = 0;
  Bf16* out = nullptr;
  int out_stride = 0;
  uint8_t* layer = nullptr;  // in slot 0
  int64_t slot_bytes = 0;
  const DeltaRun* runs = nullptr;
  const DeltaRecord* records = nullptr;
  uint8_t* prepared = nullptr;  // [record][value head]
};

// The grids are (value heads, records) and (value heads, runs).
KernelShape<DeltaArgs> delta_records_kernel();
KernelShape<DeltaArgs> delta_scan_kernel();

// ---- Sampling ----

inline constexpr int kSampleBlocks = 8;  // one cluster for each row
inline constexpr int kMaxVocabulary = 1 << 20;

struct SampleArgs {
  uint64_t* stamp = nullptr;
  const float* logits = nullptr;
  int stride = 0;
  int vocabulary = 0;
  const StepOutput* outputs = nullptr;
  const int32_t* pool = nullptr;  // first_edit and first_mask_word count its words
  Sample* samples = nullptr;
  TokenId* drawn = nullptr;
  float* kept_logits = nullptr;  // [row][vocabulary], or null
};

KernelShape<SampleArgs> sample_kernel();

}  // namespace lockstep::cuda
