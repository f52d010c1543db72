
#include <algorithm>
#include <bit>
#include <utility>

#include "backend/cuda/mla/plan.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

// Lists are padded to a few lengths, so that few CUDA graphs have to be recorded.
template <class T>
Section append_padded(std::vector<int32_t>& words, std::vector<T> values, size_t least) {
  values.resize(round_up(values.size(), std::max(least, std::bit_floor(values.size()) / 2)));
  return append(words, values);
}

std::pair<int, int> loads_and_users(const IndexItem& item) { return {item.end_pool - item.first_pool, item.tokens}; }
std::pair<int, int> loads_and_users(const LatentItem& item) { return {item.end_key - item.first_key, item.rows}; }

template <class Item, class Epilogue>
std::vector<RoundSections> append_rounds(std::vector<int32_t>& words,
                                         const std::vector<Round<Item, Epilogue>>& rounds) {
  std::vector<RoundSections> all;
  for (const Round<Item, Epilogue>& round : rounds) {
    RoundSections sections{append_padded(words, round.items, 16), append_padded(words, round.finishes, 1)};
    for (const Item& item : round.items) {
      const auto [loads, users] = loads_and_users(item);
      sections.loads += loads;
      sections.products += int64_t{loads} * users;
    }
    all.push_back(sections);
  }
  return all;
}

}  // namespace

void LatentSections::add_layout(std::vector<int>& layout) const {
  layout.insert(layout.end(), {tokens.count, tile_rows});
  for (const auto* rounds : {&index_rounds, &attention_rounds}) {
    layout.push_back(static_cast<int>(rounds->size()));
    for (const RoundSections& round : *rounds) layout.insert(layout.end(), {round.items.count, round.finishes.count});
  }
}

LatentSections append_latent(std::vector<int32_t>& words, const Step& step, const LatentGeometry& geometry,
                             const GpuFeatures& features) {
  const LatentWork work = plan_latent(step, geometry, features);
  return {append(words, work.tokens), append_rounds(words, work.index_rounds),
          append_rounds(words, work.attention_rounds), work.tile_rows};
}

int64_t layer_bytes(const LatentShape& shape) {
  const int indexer_bytes = kPoolKeysBytes + kPageTokens * kPoolInputBytes;
  return pool_keys_offset(shape.shared_size) + (shape.indexer.heads > 0 ? indexer_bytes : 0);
}

void check_shape(const LatentShape& shape) {
  if (shape.latent_size != kLatentSize || shape.key_size % 8 != 0 ||
      (shape.shared_size != 0 && shape.shared_size != kSharedKeySize)) {
    fail(
        "the CUDA back end runs latents of {} values with 0 or {} shared ones and keys in multiples of 8, not {}, {} "
        "and {}",
        kLatentSize, kSharedKeySize, shape.latent_size, shape.shared_size, shape.key_size);
  }
  const IndexerShape& indexer = shape.indexer;
  if (indexer.heads == 0) return;
  if (indexer.heads > kIndexTileHeads || indexer.head_size != kIndexSize || indexer.pool_tokens != kPoolTokens) {
    fail(
        "the CUDA back end runs an indexer of up to {} heads of {} values that chooses pools of {} tokens, not {} of "
        "{} that chooses {} of {}",
        kIndexTileHeads, kIndexSize, kPoolTokens, indexer.heads, indexer.head_size, indexer.chosen,
        indexer.pool_tokens);
  }
}

}  // namespace lockstep::cuda
