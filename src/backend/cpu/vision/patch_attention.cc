#include "backend/cpu/vision/patch_attention.h"

#include <algorithm>
#include <cstring>

namespace lockstep::cpu {
namespace {

constexpr int64_t kTileRows = 48;
constexpr int64_t kMostPartialFloats = HeadLayout{kMaxHeadSize}.partial_floats();

// One thread's working memory.
struct TileMemory {
  std::array<float, kMaxHeadSize> head;
  std::array<int16_t, kTileRows * kCodeStride> codes;
  std::array<float, kTileRows * kMostPartialFloats> merged;
  std::array<float, kTileRows * kMostPartialFloats> partials;
  std::array<float, kTileRows> scales;
};

enum Part : uint8_t { kQueries, kKeys, kValues };

}  // namespace

class PatchAttentionRunner::Layer {
 public:
  Layer(PatchAttentionRunner& owner, const FloatRows& projected, const PatchGrid& grid, const PatchAttention& attention,
        const float* rotations)
      : owner_(owner),
        kernels_(owner.processor_.kernels),
        projected_(projected),
        grid_(grid),
        shape_(attention.shape),
        rotations_(rotations),
        layout_{round_up<int64_t>(shape_.head_size, kPanelRows)},
        head_pages_(ceil_div<int64_t>(projected.count, kPageTokens)),
        pages_(owner.pages_.get<uint8_t>(shape_.heads * head_pages_ * layout_.bytes())) {
    if (attention.norms[0].weight == nullptr) return;
    for (const Norm& norm : attention.norms) norms_.emplace_back(kernels_, norm, shape_.head_size);
  }

  int64_t head_pages() const { return head_pages_; }

  void store_page(int64_t head, int64_t index, int thread) const {
    TileMemory& memory = memory_of(thread);
    uint8_t* to = page(head, index);
    int16_t* keys = memory.codes.data();
    int16_t* values = keys + kCodeStride;
    for (int64_t token = 0; token < std::min<int64_t>(kPageTokens, projected_.count - index * kPageTokens); ++token) {
      const int64_t patch = index * kPageTokens + token;
      const float key_scale = encode(patch, kKeys, head, memory, keys);
      const float value_scale = encode(patch, kValues, head, memory, values);
      memcpy(to + layout_.key_scales_at() + token * sizeof(float), &key_scale, sizeof(float));
      memcpy(to + layout_.value_scales_at() + token * sizeof(float), &value_scale, sizeof(float));
      scatter<int16_t>(keys, values, layout_, token, to);
    }
  }

  void attend_tile(int64_t head, int64_t first, const FloatRows& out, int thread) const {
    TileMemory& memory = memory_of(thread);
    const int64_t rows = std::min(kTileRows, projected_.count - first);
    const int64_t floats = layout_.partial_floats();
    for (int64_t i = 0; i < rows; ++i) {
      memory.scales[i] = shape_.score_scale * encode(first + i, kQueries, head, memory, &memory.codes[i * kCodeStride]);
    }
    for (int64_t key = 0; key < projected_.count; key += kSplitKeys) {
      attend_split(head, key, rows, memory, key == 0 ? memory.merged.data() : memory.partials.data());
      for (int64_t i = 0; key > 0 && i < rows; ++i) {
        kernels_.merge_partial(&memory.partials[i * floats], layout_.size, &memory.merged[i * floats]);
      }
    }
    for (int64_t i = 0; i < rows; ++i) {
      const float* merged = &memory.merged[i * floats];
      const float scale = 1 / merged[layout_.size + 1];
      float* to = out.row(first + i) + head * shape_.head_size;
      for (int d = 0; d < shape_.head_size; ++d) to[d] = merged[d] * scale;
    }
  }

 private:
  TileMemory& memory_of(int thread) const { return *owner_.scratch_[thread].get<TileMemory>(1); }
  uint8_t* page(int64_t head, int64_t index) const { return pages_ + (head * head_pages_ + index) * layout_.bytes(); }

  void attend_split(int64_t head, int64_t first_key, int64_t rows, const TileMemory& memory, float* partials) const {
    const int64_t keys = std::min(kSplitKeys, projected_.count - first_key);
    const int64_t first_page = first_key / kPageTokens;
    std::array<KeyRange, kTileRows> visible;
    visible.fill({0, keys});
    SplitWork work{.layout = layout_,
                   .following = page(head, first_page + kSplitPages < head_pages_ ? first_page + kSplitPages : 0),
                   .queries = memory.codes.data(),
                   .query_scales = memory.scales.data(),
                   .visible = visible.data(),
                   .rows = rows,
                   .partials = partials};
    for (int64_t i = 0; i * kPageTokens < keys; ++i) work.pages[i] = page(head, first_page + i);
    kernels_.attend_split(work);
  }

  // Norms and turns one head, and returns the scale of its codes.
  float encode(int64_t patch, Part part, int64_t head, TileMemory& memory, int16_t* codes) const {
    constexpr std::array kCodings{HeadCoding::kQuery, HeadCoding::kKey, HeadCoding::kValue};
    const float* from = projected_.row(patch) + (int64_t{part} * shape_.heads + head) * shape_.head_size;
    float* values = memory.head.data();
    std::fill(std::copy_n(from, shape_.head_size, values), values + layout_.size, 0.0F);
    if (!norms_.empty()) norms_[part].apply(values, values);
    if (rotations_ != nullptr && part != kValues) rotate(static_cast<int>(patch), values);
    return kernels_.encode_head(values, layout_.size, kCodings[part], codes);
  }

  void rotate(int patch, float* head) const {
    const int y = grid_.y(patch);
    const int x = grid_.x(patch);
    for (int pair = 0; pair < shape_.head_size / 2; ++pair) {
      const float* turn = rotations_ + int64_t{2} * shape_.rotation(pair, y, x);
      float& first = head[shape_.pair_start(pair)];
      float& second = head[shape_.pair_start(pair) + shape_.pair_gap()];
      const float old = first;
      first = old * turn[0] - second * turn[1];
      second = second * turn[0] + old * turn[1];
    }
  }

  PatchAttentionRunner& owner_;
  const Kernels& kernels_;
  const FloatRows projected_;
  const PatchGrid grid_;
  const PatchAttentionShape shape_;
  const float* const rotations_;
  const HeadLayout layout_;
  const int64_t head_pages_;
  uint8_t* const pages_;
  std::vector<RowNorm> norms_;
};

void PatchAttentionRunner::run(const FloatRows& projected, const PatchGrid& grid, const PatchAttention& attention,
                               const float* rotations, const FloatRows& out) {
  if (attention.shape.head_size > kMaxHeadSize) fail("heads cannot have more than {} values", kMaxHeadSize);
  const Layer layer(*this, projected, grid, attention, rotations);
  const int64_t pages = layer.head_pages();
  const int64_t tiles = ceil_div(projected.count, kTileRows);
  processor_.pool.for_each(attention.shape.heads * pages, 1,
                           [&](int64_t item, int thread) { layer.store_page(item / pages, item % pages, thread); });
  processor_.pool.for_each(attention.shape.heads * tiles, 1, [&](int64_t item, int thread) {
    layer.attend_tile(item / tiles, item % tiles * kTileRows, out, thread);
  });
}

}  // namespace lockstep::cpu
