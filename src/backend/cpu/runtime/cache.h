#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/attention/head_layout.h"
#include "backend/cpu/runtime/memory.h"

namespace lockstep::cpu {

// One delta layer's part of a slot: each head's state in panels of 32 value columns, as it was before any tentative
// row; then the raw rows that the convolution still needs, and the tentative rows after them.
struct StateLayout {
  explicit StateLayout(const DeltaShape& shape)
      : panels(ceil_div<int64_t>(shape.head_size, kPanelRows)),
        panel_floats(shape.head_size * kPanelRows),
        history_at(shape.value_heads * panels * panel_floats),
        gates_at(shape.projected_width()),
        row_floats(round_up<int64_t>(gates_at + (shape.has_channel_decay() ? 2 * shape.output_width() : 0), 16)) {}

  int64_t floats() const { return history_at + (kConvTaps - 1 + kMaxTentative) * row_floats; }

  int64_t panels;  // per head
  int64_t panel_floats;
  int64_t history_at;
  int64_t gates_at;  // in a row, for KDA
  int64_t row_floats;
};

HeadLayout head_layout(const AttentionShape& shape, KvType type);
int64_t kv_page_bytes(const AttentionShape& shape, KvType type);
// Position p lies in page p / kPageTokens % ring_pages of its ring. The room beyond the window lets drafts be taken
// back, and a step of up to a page of rows write in place.
int64_t ring_pages(const AttentionShape& shape);

// Pages and slots take resident memory only once they are used.
class CpuCache final : public Cache {
 public:
  CpuCache(const CacheShape& shape, const CacheCapacity& capacity);

  static int64_t page_bytes(const CacheShape& shape);
  static int64_t slot_bytes(const CacheShape& shape);

  void copy_page(int from, int to) override;
  void copy_slot(int from, int to) override;
  std::string layout() const override { return "cpu-1"; }
  void read(CacheUnit unit, int index, std::span<uint8_t> to) override;
  void write(CacheUnit unit, int index, std::span<const uint8_t> from) override;

  int64_t discard() const { return pages_.memory.discard() + slots_.memory.discard(); }

  const CacheShape& shape() const { return shape_; }
  // These fail for a page or slot that does not exist.
  uint8_t* page(int index, int layer) const { return pages_.at(index) + page_offsets_[layer]; }
  uint8_t* latent_page(int index, int layer) const { return pages_.at(index) + page_offsets_[after_attention(layer)]; }
  uint8_t* indexed_page(int index, int layer) const {
    return pages_.at(index) + page_offsets_[after_attention(layer) + shape_.latent_layers.size()];
  }
  float* ngram_state(int slot, int layer) const {
    return state(slot, static_cast<int>(shape_.delta_layers.size()) + layer);
  }
  uint8_t* ring(int slot, int layer) const { return slots_.at(slot) + slot_offsets_[layer]; }
  float* state(int slot, int layer) const {
    return reinterpret_cast<float*>(slots_.at(slot) + slot_offsets_[after_attention(layer)]);
  }

 private:
  struct Store {
    Store(const char* unit, int count, int64_t bytes);
    uint8_t* at(int index) const;

    const char* unit;
    int count;
    int64_t bytes;
    Mapping memory;
  };

  uint8_t* whole(CacheUnit unit, int index, size_t bytes) const;
  size_t after_attention(int layer) const { return shape_.attention_layers.size() + layer; }

  CacheShape shape_;
  std::vector<int64_t> page_offsets_;  // of each attention, latent and indexed layer, then the end
  std::vector<int64_t> slot_offsets_;  // of each attention, delta and n-gram layer, then the end
  Store pages_;
  Store slots_;
};

}  // namespace lockstep::cpu
