#include <algorithm>
#include <array>
#include <numeric>

#include "backend/cpu_variants.h"
#include "backend/factory/factory.h"
#include "check/attention/attention.h"

namespace lockstep {
namespace {

using check::Random;
using check::Table;

using Mixer =
    std::function<void(Operations& ops, const std::vector<std::unique_ptr<Rows>>& in, Cache& cache, Rows& out)>;

// The rows of `inputs` as one sequence, in steps of `chunk` tokens.
std::vector<float> run_in_steps(Backend& backend, const CacheShape& shape, const std::vector<Table>& inputs,
                                int out_width, int chunk, const Mixer& mixer) {
  const int length = inputs.front().rows();
  Step step{.pages = std::vector<int32_t>(shape.has_pages() ? ceil_div(length, kPageTokens) : 0)};
  std::iota(step.pages.rbegin(), step.pages.rend(), 0);
  const auto cache = backend.make_cache(shape, {.pages = static_cast<int>(step.pages.size()), .slots = 1});
  std::vector<std::unique_ptr<Rows>> in;
  in.reserve(inputs.size());
  for (const Table& input : inputs) in.push_back(backend.make_rows(RowsKind::kActivation, chunk, input.width));
  const auto out = backend.make_rows(RowsKind::kActivation, chunk, out_width);
  std::vector<float> all;
  for (int first = 0; first < length; first += chunk) {
    std::vector<int> rows(std::min(chunk, length - first));
    std::iota(rows.begin(), rows.end(), first);
    for (size_t i = 0; i < in.size(); ++i) backend.write_rows(inputs[i].gather(rows).values, *in[i]);
    step.tokens.resize(rows.size());
    step.sequences = {{.rows = static_cast<int>(rows.size()), .position = first}};
    backend.launch(step, 0, [&](Operations& ops) { mixer(ops, in, *cache, *out); });
    backend.collect();
    const std::vector<float> part = backend.read_rows(*out);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

Computation attention(const AttentionShape& shape, KvType type, const Table& input, int chunk) {
  return [=](Backend& backend) {
    Random random(1);
    const check::TestAttention layer(backend, random, shape, true, 0);
    return run_in_steps(backend, {{shape}, {}, type}, {input}, shape.output_width(), chunk,
                        [&](Operations& ops, const auto& in, Cache& cache, Rows& out) {
                          ops.attend(*in[0], layer.weights, cache, out);
                        });
  };
}

// Queries, absorbed queries and keys.
std::vector<Table> latent_inputs(const LatentShape& shape, int length) {
  Random random(5);
  return {random.normal_table(length, shape.query_width()), random.normal_table(length, shape.absorbed_width()),
          random.normal_table(length, shape.key_width())};
}

Computation latent_attention(const LatentShape& shape, const std::vector<Table>& inputs, int chunk) {
  return [=](Backend& backend) {
    Random random(1);
    const auto vector = [&](int size) { return backend.make_vector(random.uniform_vector(size, 0.5F, 1.5F)); };
    const IndexerShape& indexer = shape.indexer;
    const std::array vectors{vector(shape.latent_size), vector(indexer.head_size), vector(indexer.head_size),
                             vector(indexer.pool_tokens * indexer.head_size)};
    const LatentWeights weights{
        0, {vectors[0].get(), 1e-6F}, {vectors[1].get(), 1e-6F}, vectors[2].get(), vectors[3].get()};
    return run_in_steps(backend, {.latent_layers = {shape}}, inputs, shape.absorbed_width(), chunk,
                        [&](Operations& ops, const auto& in, Cache& cache, Rows& out) {
                          ops.attend_latent(*in[0], *in[1], *in[2], weights, cache, out);
                        });
  };
}

// The control is the reference back end: the same mathematics with other roundings.
void expect_one_result(const std::function<Computation(int chunk)>& in_steps_of, double limit) {
  const std::vector<float> result = compute_in_every_variant(in_steps_of(37));
  for (const int chunk : {1, 7, 64, 150, 600}) {
    EXPECT_EQ(differing_values(compute(in_steps_of(chunk), {Device::kCpu, 2}), result), 0) << chunk;
  }
  const std::vector<float> reference = compute(in_steps_of(600), {Device::kReference});
  EXPECT_LT(relative_l2(result, reference), limit);
  EXPECT_GT(differing_values(result, reference), std::ssize(result) / 2);
}

// 600 tokens make three KV splits, which threads share in short steps and one thread merges in long ones.
// Steps of 150 rows and more overflow the rings of all but the widest window.
TEST(CpuAttention, HasOneResultInEveryVariantAndStepSize) {
  AttentionShape shape{
      .heads = 2, .kv_heads = 1, .head_size = 48, .rotary_size = 16, .gated = true, .score_scale = 0.3F};
  const Table input = Random(3).normal_table(600, shape.projected_width());
  for (const int window : {0, 3, 20, 65, 300, 1000}) {
    SCOPED_TRACE(window);
    shape.window = window;
    for (const KvType type : {KvType::k16Bit, KvType::k8Bit}) {
      expect_one_result([&](int chunk) { return attention(shape, type, input, chunk); }, 2e-3);
    }
  }
}

// So many rows of such wide heads that the shared KV splits of a step take several waves.
TEST(CpuAttention, MergesKvSplitsInOrderAcrossWaves) {
  const AttentionShape shape{.heads = 48, .kv_heads = 1, .head_size = 1024, .score_scale = 0.04F, .window = 1700};
  const Table input = Random(6).normal_table(7, shape.projected_width());
  const Computation computation = [&](Backend& backend) {
    Random random(1);
    const check::TestAttention layer(backend, random, shape, true, 0);
    const auto cache = backend.make_cache({{shape}}, {.slots = 1});
    const auto in = backend.make_rows(RowsKind::kActivation, input.rows(), input.width);
    const auto out = backend.make_rows(RowsKind::kActivation, input.rows(), shape.output_width());
    backend.write_rows(input.values, *in);
    // A few tokens in each KV split; the zeros between them are valid keys and values.
    for (int position = 0; position < 2000; position += 245) {
      const Step step{.tokens = std::vector<TokenId>(7), .sequences = {{.rows = 7, .position = position}}};
      backend.launch(step, 0, [&](Operations& ops) { ops.attend(*in, layer.weights, *cache, *out); });
      backend.collect();
    }
    return backend.read_rows(*out);
  };
  EXPECT_EQ(differing_values(compute(computation, {Device::kCpu, 2}), compute(computation, {Device::kCpu, 1})), 0);
}

TEST(CpuAttention, ATokenThatIsNotFiniteChangesOnlyTheRowsThatSeeIt) {
  AttentionShape shape{.heads = 1, .kv_heads = 1, .head_size = 32, .rotary_size = 32};
  const Table clean = Random(4).normal_table(20, shape.projected_width());
  for (const auto& [window, token, seen_by] : {std::array{0, 19, 1}, {5, 3, 5}}) {
    shape.window = window;
    for (const KvType type : {KvType::k16Bit, KvType::k8Bit}) {
      for (const float bad : {NAN, INFINITY}) {
        Table spoiled = clean;
        std::ranges::fill(spoiled.row(token), bad);
        EXPECT_EQ(differing_values(compute(attention(shape, type, spoiled, 20), {Device::kCpu, 1}),
                                   compute(attention(shape, type, clean, 20), {Device::kCpu, 1})),
                  seen_by * shape.output_width());
      }
    }
  }
}

TEST(CpuAttention, AWindowTakesNoRoomInPages) {
  const auto backend = make_backend({Device::kCpu, 1});
  const AttentionShape global{.heads = 2, .kv_heads = 1, .head_size = 64};
  AttentionShape local = global;
  local.window = 1024;
  const int64_t page = backend->page_bytes({{global}});
  EXPECT_EQ(backend->page_bytes({{local, global}}), page);
  EXPECT_EQ(backend->slot_bytes({{local, global}}), (1024 / kPageTokens + 1) * page);
}

// A shared key far longer than the latent must not cost the latent its precision.
TEST(CpuMla, DenseHasOneResultInEveryVariantAndStepSize) {
  const LatentShape shape{.heads = 3, .latent_size = 40, .key_size = 8, .shared_size = 12, .score_scale = 0.2F};
  std::vector<Table> inputs = latent_inputs(shape, 600);
  for (float& value : inputs[0].values) value /= 100;
  for (int row = 0; row < 600; ++row) {
    for (float& value : inputs[2].row(row).last(shape.shared_size)) value *= 100;
  }
  expect_one_result([&](int chunk) { return latent_attention(shape, inputs, chunk); }, 3e-4);
}

// Three distinct indexer keys, so most pools tie and the reference agrees only if ties go to the earlier pool.
TEST(CpuMla, SparseHasOneResultInEveryVariantAndStepSize) {
  for (const auto& [pool_tokens, chosen] : {std::pair{4, 70}, {16, 2}, {1, 9}}) {
    SCOPED_TRACE(pool_tokens);
    const LatentShape shape{
        .heads = 2, .latent_size = 32, .key_size = 8, .score_scale = 0.2F, .indexer = {9, 20, pool_tokens, chosen}};
    std::vector<Table> inputs = latent_inputs(shape, 600);
    const Table distinct = Random(7).normal_table(3, 2 * shape.indexer.head_size);
    for (int row = 0; row < 600; ++row) {
      std::ranges::copy(distinct.row(row / pool_tokens % 7 % 3), inputs[2].row(row).begin() + shape.latent_size);
    }
    expect_one_result([&](int chunk) { return latent_attention(shape, inputs, chunk); }, 3e-4);
  }
}

TEST(CpuMla, RefusesShapesThatItCannotRun) {
  const auto backend = make_backend({Device::kCpu, 1});
  const auto make = [&](const LatentShape& shape) { backend->make_cache({.latent_layers = {shape}}, {.pages = 1}); };
  EXPECT_NO_THROW(make({.heads = 1, .latent_size = 1024, .indexer = {1, 8, 4, 2}}));
  EXPECT_THROW(make({.heads = 1, .latent_size = 1025, .indexer = {1, 8, 4, 2}}), Error);
  EXPECT_THROW(make({.heads = 1, .latent_size = 1024, .indexer = {1, 8, 3, 2}}), Error);
  EXPECT_THROW(make({.heads = 1, .latent_size = 1024, .indexer = {1, 8, 4, 0}}), Error);
}

}  // namespace
}  // namespace lockstep
