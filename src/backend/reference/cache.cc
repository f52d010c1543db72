#include "backend/reference/cache.h"

#include <utility>

#include "backend/common/ngrams.h"
#include "backend/common/validation.h"

namespace lockstep::reference {
namespace {

int token_values(const AttentionShape& layer) { return 2 * layer.kv_heads * layer.head_size; }

void check_index(const char* what, int index, int64_t count) {
  if (index < 0 || index >= count) fail("there is no {} {} in a cache of {}", what, index, count);
}

}  // namespace

HostCache::HostCache(CacheShape shape, const CacheCapacity& capacity)
    : shape_(std::move(shape)),
      capacity_(capacity),
      pages_(capacity.pages + capacity.host_pages),
      slots_(capacity.slots + capacity.host_slots) {}

int64_t HostCache::page_bytes(const CacheShape& shape) {
  int64_t values = 0;
  for (const AttentionShape& layer : shape.attention_layers) values += layer.window > 0 ? 0 : token_values(layer);
  for (const LatentShape& layer : shape.latent_layers) values += layer.key_width();
  for (const IndexedShape& layer : shape.indexed_layers) values += indexed_token_values(layer);
  return values * kPageTokens * int64_t{sizeof(float)};
}

int64_t HostCache::slot_bytes(const CacheShape& shape) {
  int64_t values = 0;
  for (const DeltaShape& layer : shape.delta_layers) {
    values +=
        int64_t{layer.output_width()} * layer.head_size + int64_t{kConvTaps - 1} * layer.conv_width() +
        int64_t{kMaxTentative} * (layer.projected_width() + (layer.has_channel_decay() ? 2 * layer.output_width() : 0));
  }
  for (const AttentionShape& layer : shape.attention_layers) {
    if (layer.window > 0) values += int64_t{window_ring_tokens(layer)} * token_values(layer);
  }
  for (const NgramShape& layer : shape.ngram_layers)
    values += ngram_ring_rows(layer) * (int64_t{kStreams} * layer.width + 1);
  return values * int64_t{sizeof(float)};
}

void HostCache::copy_page(int from, int to) {
  for (const int index : {from, to}) check_index("page", index, std::ssize(pages_));
  pages_[to] = pages_[from];
}

void HostCache::copy_slot(int from, int to) {
  for (const int index : {from, to}) check_index("slot", index, std::ssize(slots_));
  slots_[to] = slots_[from];
}

std::vector<Floats> HostCache::part_of_pages(const StepSequence& sequence, const Step& step, size_t part,
                                             int token_values) {
  std::vector<Floats> pages;
  for (const int index : pages_of(step, sequence)) {
    check_index("page", index, capacity_.pages);
    pages_[index].resize(shape_.attention_layers.size() + shape_.latent_layers.size() + shape_.indexed_layers.size());
    pages_[index][part].resize(size_t{kPageTokens} * token_values);
    pages.emplace_back(pages_[index][part]);
  }
  return pages;
}

std::vector<Floats> HostCache::attention_pages(const StepSequence& sequence, const Step& step, int layer) {
  return part_of_pages(sequence, step, layer, token_values(shape_.attention_layers[layer]));
}

std::vector<Floats> HostCache::latent_pages(const StepSequence& sequence, const Step& step, int layer) {
  return part_of_pages(sequence, step, shape_.attention_layers.size() + layer, shape_.latent_layers[layer].key_width());
}

std::vector<Floats> HostCache::indexed_pages(const StepSequence& sequence, const Step& step, int layer) {
  return part_of_pages(sequence, step, shape_.attention_layers.size() + shape_.latent_layers.size() + layer,
                       indexed_token_values(shape_.indexed_layers[layer]));
}

NgramState& HostCache::ngram_state(int slot, int layer) {
  check_index("slot", slot, capacity_.slots);
  const NgramShape& shape = shape_.ngram_layers[layer];
  slots_[slot].ngrams.resize(shape_.ngram_layers.size());
  NgramState& state = slots_[slot].ngrams[layer];
  state.tokens.resize(ngram_ring_rows(shape));
  state.inputs.resize(state.tokens.size() * kStreams * shape.width);
  return state;
}

Floats HostCache::window_ring(int slot, int layer) {
  check_index("slot", slot, capacity_.slots);
  const AttentionShape& shape = shape_.attention_layers[layer];
  std::vector<std::vector<float>>& rings = slots_[slot].rings;
  rings.resize(shape_.attention_layers.size());
  rings[layer].resize(static_cast<size_t>(window_ring_tokens(shape)) * token_values(shape));
  return rings[layer];
}

DeltaState& HostCache::state(int slot, int layer) {
  check_index("slot", slot, capacity_.slots);
  slots_[slot].states.resize(shape_.delta_layers.size());
  return slots_[slot].states[layer];
}

}  // namespace lockstep::reference
