#include "backend/cpu/runtime/cache.h"

#include <cstring>

#include "backend/common/validation.h"
#include "backend/cpu/attention/indexed_layout.h"
#include "backend/cpu/mla/latent_pages.h"
#include "backend/cpu/residual/gated_streams.h"
#include "base/error.h"

namespace lockstep::cpu {
namespace {

std::vector<int64_t> page_offsets(const CacheShape& shape) {
  validate(shape);
  std::vector<int64_t> offsets{0};
  for (const AttentionShape& layer : shape.attention_layers) {
    offsets.push_back(offsets.back() + (layer.window > 0 ? 0 : kv_page_bytes(layer, shape.kv_type)));
  }
  for (const LatentShape& layer : shape.latent_layers) offsets.push_back(offsets.back() + LatentLayout(layer).bytes());
  for (const IndexedShape& layer : shape.indexed_layers) offsets.push_back(offsets.back() + IndexedLayout(layer).bytes);
  return offsets;
}

std::vector<int64_t> slot_offsets(const CacheShape& shape) {
  validate(shape);
  std::vector<int64_t> offsets{0};
  for (const AttentionShape& layer : shape.attention_layers) {
    offsets.push_back(offsets.back() + ring_pages(layer) * kv_page_bytes(layer, shape.kv_type));
  }
  for (const DeltaShape& layer : shape.delta_layers) {
    offsets.push_back(offsets.back() + StateLayout(layer).floats() * int64_t{sizeof(float)});
  }
  for (const NgramShape& layer : shape.ngram_layers) offsets.push_back(offsets.back() + ngram_state_bytes(layer));
  return offsets;
}

}  // namespace

HeadLayout head_layout(const AttentionShape& shape, KvType type) {
  if (shape.head_size > kMaxHeadSize) {
    fail("the CPU back end takes heads of up to {} values, not {}", kMaxHeadSize, shape.head_size);
  }
  return {round_up<int64_t>(shape.head_size, kPanelRows), type == KvType::k8Bit};
}

int64_t kv_page_bytes(const AttentionShape& shape, KvType type) {
  return shape.kv_heads * head_layout(shape, type).bytes();
}

int64_t ring_pages(const AttentionShape& shape) {
  static_assert(kMaxTentative <= kPageTokens);
  return shape.window == 0 ? 0 : ceil_div<int64_t>(shape.window - 1, kPageTokens) + 1;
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

uint8_t* CpuCache::whole(CacheUnit unit, int index, size_t bytes) const {
  const Store& store = unit == CacheUnit::kPage ? pages_ : slots_;
  if (static_cast<int64_t>(bytes) != store.bytes) fail("a {} has {} bytes, not {}", store.unit, store.bytes, bytes);
  return store.at(index);
}

void CpuCache::read(CacheUnit unit, int index, std::span<uint8_t> to) {
  memcpy(to.data(), whole(unit, index, to.size()), to.size());
}

void CpuCache::write(CacheUnit unit, int index, std::span<const uint8_t> from) {
  memcpy(whole(unit, index, from.size()), from.data(), from.size());
}

}  // namespace lockstep::cpu
