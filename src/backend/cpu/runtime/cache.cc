#include "backend/cpu/runtime/cache.h"

#include <cstring>

#include "backend/cpu/mla/latent_pages.h"
#include "base/error.h"

namespace lockstep::cpu {
namespace {

void check_shape(const AttentionShape& layer) {
  if (layer.kv_heads < 1 || layer.heads < 1 || layer.heads % layer.kv_heads != 0 || layer.head_size < 1 ||
      layer.head_size > kMaxHeadSize || layer.rotary_size < 0 || layer.rotary_size > layer.head_size ||
      layer.rotary_size % 2 != 0) {
    fail("attention cannot have {} query heads over {} key heads of {} values, {} of them rotary", layer.heads,
         layer.kv_heads, layer.head_size, layer.rotary_size);
  }
  if (layer.window < 0) fail("attention cannot have a window of {} tokens", layer.window);
}

void check_shape(const DeltaShape& layer) {
  if (layer.key_heads < 1 || layer.value_heads < 1 || layer.value_heads % layer.key_heads != 0 || layer.head_size < 1 ||
      (layer.has_channel_decay() && layer.value_heads != layer.key_heads)) {
    fail("the delta rule cannot have {} value heads over {} key heads of {} values", layer.value_heads, layer.key_heads,
         layer.head_size);
  }
  if (layer.gate_rank < 0) fail("the delta rule cannot have gates of rank {}", layer.gate_rank);
}

std::vector<int64_t> page_offsets(const CacheShape& shape) {
  std::vector<int64_t> offsets{0};
  for (const AttentionShape& layer : shape.attention_layers) {
    check_shape(layer);
    offsets.push_back(offsets.back() + (layer.window > 0 ? 0 : kv_page_bytes(layer, shape.kv_type)));
  }
  for (const LatentShape& layer : shape.latent_layers) offsets.push_back(offsets.back() + LatentLayout(layer).bytes());
  return offsets;
}

std::vector<int64_t> slot_offsets(const CacheShape& shape) {
  std::vector<int64_t> offsets{0};
  for (const AttentionShape& layer : shape.attention_layers) {
    check_shape(layer);
    offsets.push_back(offsets.back() + ring_pages(layer) * kv_page_bytes(layer, shape.kv_type));
  }
  for (const DeltaShape& layer : shape.delta_layers) {
    check_shape(layer);
    offsets.push_back(offsets.back() + StateLayout(layer).floats() * int64_t{sizeof(float)});
  }
  return offsets;
}

}  // namespace

HeadLayout head_layout(const AttentionShape& shape, KvType type) {
  return {round_up<int64_t>(shape.head_size, kPanelRows), type == KvType::k8Bit};
}

int64_t kv_page_bytes(const AttentionShape& shape, KvType type) {
  return shape.kv_heads * head_layout(shape, type).bytes();
}

int64_t ring_pages(const AttentionShape& shape) {
  static_assert(kMaxTentative <= kPageTokens);
  return shape.window == 0 ? 0 : ceil_div<int64_t>(shape.window - 1, kPageTokens) + 1;
}

std::span<const int32_t> pages_of(const Step& step, const StepSequence& sequence) {
  const int end = sequence.position + sequence.rows;
  const int64_t count = ceil_div(end, kPageTokens);
  if (sequence.first_page < 0 || sequence.first_page + count > std::ssize(step.pages)) {
    fail("a step lists too few pages for a sequence of {} tokens", end);
  }
  return std::span(step.pages).subspan(sequence.first_page, count);
}

CpuCache::Store::Store(const char* unit, int count, int64_t bytes)
    : unit(unit), count(count), bytes(bytes), memory(count * bytes, PageSize::kHuge) {}

uint8_t* CpuCache::Store::at(int index) const {
  if (index < 0 || index >= count) fail("the cache has {} {}s, so there is no {} {}", count, unit, unit, index);
  return memory.data() + index * bytes;
}

CpuCache::CpuCache(const CacheShape& shape, const CacheCapacity& capacity)
    : shape_(shape),
      page_offsets_(page_offsets(shape)),
      slot_offsets_(slot_offsets(shape)),
      pages_("page", capacity.pages + capacity.host_pages, page_offsets_.back()),
      slots_("slot", capacity.slots + capacity.host_slots, slot_offsets_.back()) {}

int64_t CpuCache::page_bytes(const CacheShape& shape) { return page_offsets(shape).back(); }
int64_t CpuCache::slot_bytes(const CacheShape& shape) { return slot_offsets(shape).back(); }

void CpuCache::copy_page(int from, int to) {
  if (pages_.bytes > 0) memmove(pages_.at(to), pages_.at(from), pages_.bytes);
}

void CpuCache::copy_slot(int from, int to) {
  if (slots_.bytes > 0) memmove(slots_.at(to), slots_.at(from), slots_.bytes);
}

}  // namespace lockstep::cpu
