// MLA at the shapes of Kimi Linear and GLM-5.3-Flash.

#include <fmt/core.h>

#include <algorithm>

#include "bench/kernel_timer.h"
#include "check/mla/mla.h"

namespace lockstep {
namespace {

constexpr LatentShape kDense{32, 512, 128, 64, 128, 0.072F};
constexpr LatentShape kSparse{64, 512, 256, 0, 256, 0.0625F, {32, 128, 4, 512}};

constexpr int kRandomPages = 7;

// So many sequences, each with so many rows after `context` tokens.
struct Batch {
  int sequences = 0;
  int rows = 0;
  int context = 0;

  int pages_each() const { return ceil_div(context + rows, kPageTokens); }
  Step step() const { return sequences_step(sequences, context, rows, pages_each()); }
};

KernelCall make_call(Backend& backend, const LatentShape& shape, const std::shared_ptr<Cache>& cache, int layers,
                     int tokens) {
  check::Random random(tokens);
  const auto layer = std::make_shared<check::TestLatent>(backend, random, shape, 0);
  const auto queries = normal_rows(backend, random, RowsKind::kActivation, tokens, shape.query_width(), 64);
  const auto absorbed = normal_rows(backend, random, RowsKind::kActivation, tokens, shape.absorbed_width(), 64);
  const auto keys = normal_rows(backend, random, RowsKind::kActivation, tokens, shape.key_width());
  const std::shared_ptr<Rows> out = backend.make_rows(RowsKind::kActivation, tokens, shape.absorbed_width());
  return [=](Operations& ops, int call) {
    layer->weights.layer = call % layers;
    ops.attend_latent(*queries, *absorbed, *keys, layer->weights, *cache, *out);
  };
}

KernelRun latent_run(Backend& backend, const LatentShape& shape, const Batch& batch, bool on_gpu) {
  const IndexerShape& indexer = shape.indexer;
  const int tokens = batch.sequences * batch.rows;
  const int seen = batch.context + (batch.rows + 1) / 2;
  const int pools = indexer.heads > 0 && seen > indexer.chosen * indexer.pool_tokens ? seen / indexer.pool_tokens : 0;
  const int keys = pools > 0 ? indexer.chosen * indexer.pool_tokens : seen;
  const int64_t bytes = int64_t{2} * batch.sequences *
                        (int64_t{keys} * (shape.latent_size + shape.shared_size) + int64_t{pools} * indexer.head_size);
  const double flops =
      2.0 * tokens *
      (1.0 * keys * shape.heads * (2 * shape.latent_size + shape.shared_size) + 1.0 * pools * indexer.query_width());
  const int most_layers = !on_gpu ? 2 : batch.rows > kMaxTentative ? 4 : 32;
  const auto layers = static_cast<int>(std::min<int64_t>(kRotationBytes / bytes + 1, most_layers));
  const int pages = std::max(batch.sequences * batch.pages_each(), kRandomPages);
  const std::shared_ptr<Cache> cache =
      backend.make_cache({.latent_layers = std::vector(layers, shape)}, {.pages = pages, .slots = batch.sequences});
  // Copies of a few pages stand for a prefill of the whole context.
  const auto fill = make_call(backend, shape, cache, layers, kRandomPages * kPageTokens);
  backend.launch(Batch{1, kRandomPages * kPageTokens}.step(), 0, [&](Operations& ops) {
    for (int call = 0; call < layers; ++call) fill(ops, call);
  });
  backend.collect();
  for (int page = kRandomPages; page < pages; ++page) cache->copy_page(page % kRandomPages, page);
  return {tokens,
          static_cast<double>(bytes),
          flops,
          on_gpu && batch.rows <= kMaxTentative ? 64 : layers,
          [batch](int /*round*/) { return std::vector{batch.step()}; },
          make_call(backend, shape, cache, layers, tokens)};
}

}  // namespace

void add_mla_groups(std::vector<KernelGroup>& groups, bool on_gpu) {
  for (const LatentShape& shape : {kDense, kSparse}) {
    const auto add = [&](const char* work, int context, const std::vector<int>& counts, int rows) {
      const auto prepare = [=](Backend& backend, int /*rounds*/) {
        std::vector<KernelRun> runs;
        for (const int count : counts) runs.push_back(latent_run(backend, shape, {count, rows, context}, on_gpu));
        return runs;
      };
      const char* kind = shape.indexer.heads > 0 ? "sparse" : "dense";
      groups.push_back({fmt::format("latent {} {}x512 {} at {}", kind, shape.heads, work, context), prepare});
    };
    add("decode", 4096, on_gpu ? std::vector{1, 4, 8, 32, 64, 256} : std::vector{1}, 1);
    add("prefill", 0, {1}, on_gpu ? 2048 : 128);
    if (!on_gpu) continue;
    add("decode", 32768, {1, 8}, 1);
    add("decode", 131072, {1, 2}, 1);
    add("prefill", 32768, {1}, 2048);
  }
}

}  // namespace lockstep
