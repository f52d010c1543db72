// What `bench --kernels` times: the runs of each operation, and then the list of shapes.

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "bench/workbench.h"
#include "check/attention/attention.h"
#include "check/delta/delta.h"
#include "check/mla/mla.h"
#include "check/moe/moe.h"

namespace lockstep {
namespace {

using enum RowsKind;
using check::kEpsilon;
using check::plain_step;
using Runs = std::vector<KernelRun>;
using Counts = std::vector<int>;

Runs gemm_runs(Workbench& bench, const char* format, int rows, int cols, const Counts& counts) {
  struct Matrices {
    std::vector<check::Weights> weights;
    std::vector<std::unique_ptr<Matrix>> packed;
  };
  const auto all = std::make_shared<Matrices>();
  const auto add_weights = [&] { all->weights.emplace_back(check::weight_format(format), rows, cols, bench.random); };
  add_weights();
  const int64_t bytes = stored_bytes(all->weights.front().view);
  const int copies = copies_for(bytes, 1024);
  for (int copy = 0; copy < copies; ++copy) {
    if (copy > 0 && !bench.on_gpu) add_weights();  // A CPU may compute straight from the source.
    all->packed.push_back(bench.backend.make_matrix({{all->weights.back().view}}));
  }
  Runs runs;
  for (const int tokens : counts) {
    const auto in = bench.input(kActivation, tokens, cols);
    const auto out = bench.output(tokens, rows);
    const auto call = [=](Operations& ops, int number) { ops.project(*in, *all->packed[number % copies], *out); };
    const double flops = 2.0 * tokens * rows * cols;
    runs.push_back(
        {tokens, static_cast<double>(bytes), flops, bench.calls_for(copies, tokens), {plain_step(tokens)}, call});
  }
  return runs;
}

Runs float_gemm_runs(Workbench& bench, int outputs, int inputs, const Counts& counts) {
  const auto copies = bench.float_rotation(outputs, inputs);
  Runs runs;
  for (const int tokens : counts) {
    const auto in = bench.floats(tokens, inputs);
    const auto out = bench.floats(tokens, outputs);
    const auto call = [=](Operations& ops, int i) { ops.project_floats(*in, *copies[i % copies.size()], *out); };
    runs.push_back(bench.light_run(tokens, 4.0 * inputs * (outputs + tokens), 2.0 * tokens * outputs * inputs, call));
  }
  return runs;
}

Runs grouped_runs(Workbench& bench, const GroupShape& shape, const Counts& counts) {
  const int outputs = shape.groups * shape.outputs;
  const auto copies = bench.rotation(
      outputs, shape.inputs, [&](std::span<const float> values) { return bench.backend.make_grouped(shape, values); });
  const auto bytes = static_cast<double>(bench.backend.grouped_bytes(shape));
  Runs runs;
  for (const int tokens : counts) {
    const auto in = bench.input(kActivation, tokens, shape.groups * shape.input_stride, 16);
    const auto out = bench.output(tokens, outputs);
    const auto call = [=](Operations& ops, int i) { ops.project_groups(*in, *copies[i % copies.size()], *out); };
    runs.push_back(bench.light_run(tokens, bytes, 2.0 * tokens * outputs * shape.inputs, call));
  }
  return runs;
}

Runs branch_runs(Workbench& bench, int width, const Counts& counts) {
  const auto weight = bench.near_one(width);
  Runs runs;
  for (const int tokens : counts) {
    const auto branch = bench.floats(tokens, width);
    const auto residual = bench.floats(tokens, width);
    const auto normalized = bench.output(tokens, width, kNormalized);
    runs.push_back(bench.light_run(tokens, 14.0 * tokens * width, 0, [=](Operations& ops, int /*call*/) {
      ops.add_branch(*branch, {weight.get(), kEpsilon}, *residual, 0.5F, {weight.get(), kEpsilon}, *normalized);
    }));
  }
  return runs;
}

// What lies between two sublayers: a scatter, the FP32 GEMM and a gather.
Runs junction_runs(Workbench& bench, int width, const Counts& counts) {
  const auto copies = bench.float_rotation(kMixingWidth, kStreams * width);
  const auto weight = bench.near_one(width);
  const auto base = bench.near_one(kMixingWidth);
  Runs runs;
  for (const int tokens : counts) {
    const auto branch = bench.floats(tokens, width);
    const auto streams = bench.floats(tokens, kStreams * width);
    const auto mixing = bench.floats(tokens, kMixingWidth);
    const auto residual = bench.floats(tokens, width);
    const auto normalized = bench.output(tokens, width, kNormalized);
    const double weights = 1.0 * kMixingWidth * kStreams * width;
    const double bytes = 4 * weights + tokens * (8.0 * kStreams + 10) * width;
    runs.push_back(bench.light_run(tokens, bytes, 2 * weights * tokens, [=](Operations& ops, int call) {
      const MixingWeights layer{base.get(), {1, 1, 1}, kEpsilon, kEpsilon, 20};
      ops.scatter_streams(*branch, mixing.get(), *streams);
      ops.project_floats(*streams, *copies[call % copies.size()], *mixing);
      ops.gather_streams(*streams, &layer, *mixing, *residual, {weight.get(), kEpsilon}, *normalized);
    }));
  }
  return runs;
}

Runs attention_runs(Workbench& bench, const AttentionShape& shape, int length, bool decodes) {
  Backend& backend = bench.backend;
  const int pages = length / kPageTokens + 1;
  const int seen = shape.window > 0 ? std::min(shape.window, length) : length;
  const int64_t bytes = backend.page_bytes({{{shape.heads, shape.kv_heads, shape.head_size}}}) * seen / kPageTokens;
  const int layers = decodes ? copies_for(bytes, bench.on_gpu ? 64 : 4) : bench.on_gpu ? 8 : 1;
  const std::shared_ptr<Cache> cache = backend.make_cache({std::vector(layers, shape)}, {.pages = pages, .slots = 1});
  const auto layer = std::make_shared<check::TestAttention>(backend, bench.random, shape, true, 0);
  const auto attend_over = [&](int rows) -> KernelCall {
    const auto in = bench.input(kActivation, rows, shape.projected_width());
    const auto out = bench.output(rows, shape.output_width());
    return [=](Operations& ops, int call) {
      layer->weights.layer = call % layers;
      ops.attend(*in, layer->weights, *cache, *out);
    };
  };
  const int chunk = std::min(length, 2048);
  std::vector<Step> prefill;
  for (int first = 0; first < length; first += chunk) prefill.push_back(sequences_step(1, first, chunk, pages));
  const KernelCall fill = attend_over(chunk);
  const double flops = 4.0 * shape.output_width() * seen;
  if (!decodes) return {{length, static_cast<double>(bytes), flops * (length - seen / 2.0), layers, prefill, fill}};
  for (const Step& step : prefill) run_calls(backend, step, layers, fill);
  const Step decode = sequences_step(1, length, 1, pages);
  return {{1, static_cast<double>(bytes), flops, bench.calls_for(layers, 1), {decode}, attend_over(1)}};
}

// A count is of sequences, each with `rows` after `context` tokens.
Runs attention_batch_runs(Workbench& bench, const AttentionShape& shape, int context, int rows, const Counts& counts) {
  constexpr int kRandomPages = 7;
  const auto layer = std::make_shared<check::TestAttention>(bench.backend, bench.random, shape, true, 0);
  const int pages_each = ceil_div(context + rows, kPageTokens);
  const int64_t bytes = bench.backend.page_bytes({{shape}}) * (context + rows) / kPageTokens;
  const double flops = 4.0 * shape.output_width() * (context + (rows + 1) / 2.0);
  Runs runs;
  for (const int sequences : counts) {
    const int layers = copies_for(sequences * bytes, 32);
    const int pages = std::max(sequences * pages_each, kRandomPages);
    const std::shared_ptr<Cache> cache = bench.backend.make_cache({std::vector(layers, shape)}, {.pages = pages});
    const auto attend_over = [&](int tokens) -> KernelCall {
      const auto in = bench.input(kActivation, tokens, shape.projected_width(), 128);
      const auto out = bench.output(tokens, shape.output_width());
      return [=](Operations& ops, int call) {
        layer->weights.layer = call % layers;
        ops.attend(*in, layer->weights, *cache, *out);
      };
    };
    // Copies of a few pages stand for a prefill of the whole context.
    const int filled = kRandomPages * kPageTokens;
    run_calls(bench.backend, sequences_step(1, 0, filled, kRandomPages), layers, attend_over(filled));
    for (int page = kRandomPages; page < pages; ++page) cache->copy_page(page % kRandomPages, page);
    const int tokens = sequences * rows;
    const Step step = sequences_step(sequences, context, rows, pages_each);
    runs.push_back({tokens, static_cast<double>(sequences * bytes), tokens * flops, 32, {step}, attend_over(tokens)});
  }
  return runs;
}

// A count is of tokens: `decoding` sequences have one each, and the rest are prompts of at most `prompt_rows`.
Runs delta_runs(Workbench& bench, const DeltaShape& shape, int decoding, int prompt_rows, const Counts& counts) {
  const auto layer = std::make_shared<check::TestDelta>(bench.backend, bench.random, shape, 0.15F, 0);
  Runs runs;
  for (const int tokens : counts) {
    Step step{.tokens = std::vector<TokenId>(tokens)};
    for (int row = 0; row < tokens; row += step.sequences.back().rows) {
      // Decoding sequences have a state to read, and are spread over the positions of a GPU's chunk.
      const int slot = static_cast<int>(step.sequences.size());
      step.sequences.push_back({.first_row = row,
                                .rows = row < decoding ? 1 : std::min(prompt_rows, tokens - row),
                                .position = row < decoding ? 16 + slot % 16 : 0,
                                .state_slot = slot});
    }
    const int sequences = static_cast<int>(step.sequences.size());
    const bool decodes = tokens <= decoding;
    const int64_t values = int64_t{sequences} * shape.output_width() * shape.head_size;
    const int layers = decodes ? std::max(copies_for(values, bench.on_gpu ? 256 : 64), 8) : bench.on_gpu ? 8 : 1;
    const std::shared_ptr<Cache> cache =
        bench.backend.make_cache({.delta_layers = std::vector(layers, shape)}, {.slots = sequences});
    constexpr int kDifferentRows = 64;
    const auto in = bench.input(kActivation, tokens, shape.projected_width(), kDifferentRows);
    const auto gates = shape.has_channel_decay()
                           ? bench.input(kActivation, tokens, 2 * shape.output_width(), kDifferentRows)
                           : nullptr;
    const auto out = bench.output(tokens, shape.output_width());
    const auto call = [=](Operations& ops, int number) {
      layer->weights.layer = number;
      if (gates != nullptr) return ops.channel_delta_rule(*in, *gates, layer->weights, *cache, *out);
      ops.delta_rule(*in, layer->weights, *cache, *out);
    };
    // The run advances, because a step replaces the state that it starts from.
    const double bytes = bench.on_gpu ? 2 + 6.0 / 16 : 4;  // A GPU reads half of each value, and seldom the rest.
    const double flops = 6.0 * tokens * shape.output_width() * shape.head_size;
    runs.push_back({tokens, bytes * static_cast<double>(values), flops, layers, {step}, call, true});
  }
  return runs;
}

// A count is of sequences, each with `rows` after `context` tokens.
Runs latent_runs(Workbench& bench, const LatentShape& shape, int context, int rows, const Counts& counts) {
  constexpr int kRandomPages = 7;
  const IndexerShape& indexer = shape.indexer;
  const auto layer = std::make_shared<check::TestLatent>(bench.backend, bench.random, shape, 0);
  const int seen = context + (rows + 1) / 2;
  const int pools = indexer.heads > 0 && seen > indexer.chosen * indexer.pool_tokens ? seen / indexer.pool_tokens : 0;
  const int64_t read = pools > 0 ? indexer.chosen * indexer.pool_tokens : seen;
  const int64_t bytes = 2 * (read * (shape.latent_size + shape.shared_size) + int64_t{pools} * indexer.head_size);
  const double flops =
      2.0 * read * shape.heads * (2 * shape.latent_size + shape.shared_size) + 2.0 * pools * indexer.query_width();
  const int pages_each = ceil_div(context + rows, kPageTokens);
  Runs runs;
  for (const int sequences : counts) {
    const int layers = copies_for(sequences * bytes, !bench.on_gpu ? 2 : rows > 1 ? 4 : 32);
    const int pages = std::max(sequences * pages_each, kRandomPages);
    const std::shared_ptr<Cache> cache =
        bench.backend.make_cache({.latent_layers = std::vector(layers, shape)}, {.pages = pages, .slots = sequences});
    const auto attend_over = [&](int tokens) -> KernelCall {
      const auto queries = bench.input(kActivation, tokens, shape.query_width(), 64);
      const auto absorbed = bench.input(kActivation, tokens, shape.absorbed_width(), 64);
      const auto keys = bench.input(kActivation, tokens, shape.key_width());
      const auto out = bench.output(tokens, shape.absorbed_width());
      return [=](Operations& ops, int call) {
        layer->weights.layer = call % layers;
        ops.attend_latent(*queries, *absorbed, *keys, layer->weights, *cache, *out);
      };
    };
    // Copies of a few pages stand for a prefill of the whole context.
    const int filled = kRandomPages * kPageTokens;
    run_calls(bench.backend, sequences_step(1, 0, filled, kRandomPages), layers, attend_over(filled));
    for (int page = kRandomPages; page < pages; ++page) cache->copy_page(page % kRandomPages, page);
    const int tokens = sequences * rows;
    const int calls = bench.on_gpu && rows == 1 ? 64 : layers;
    const Step step = sequences_step(sequences, context, rows, pages_each);
    runs.push_back(
        {tokens, static_cast<double>(sequences * bytes), tokens * flops, calls, {step}, attend_over(tokens)});
  }
  return runs;
}

double expert_bytes(const ExpertSource& expert) {
  return static_cast<double>(stored_bytes(expert.gate) + stored_bytes(expert.up) + stored_bytes(expert.down));
}

// One layer, far larger than the cache, meets other tokens at each call. Routing and the norm are timed too.
Runs expert_runs(Workbench& bench, const check::ExpertSetup& setup, const Counts& counts) {
  const check::TestExperts small(bench.random, {setup.format, setup.down_format, 256, {2, 1, 256}});
  if (const Support support = bench.backend.supports(small.needs()); !support) {
    log_warning("skipped {}: {}", setup.name(), support.obstacle);
    return {};
  }
  const auto layer = std::make_shared<check::TestExperts>(bench.random, setup);
  const std::shared_ptr<Experts> experts = bench.backend.make_experts(layer->source);
  const auto norm = bench.near_one(setup.hidden);
  const ExpertShape& shape = setup.shape;
  Runs runs;
  for (const int tokens : counts) {
    std::vector<std::shared_ptr<Rows>> inputs(std::clamp(128 / tokens, 2, 64));
    std::shared_ptr<Rows> residual;
    for (std::shared_ptr<Rows>& in : inputs) {
      residual = bench.input(kFloat, tokens, setup.hidden);
      in = bench.output(tokens, setup.hidden, kNormalized);
      run_calls(bench.backend, plain_step(tokens), 1, [&](Operations& ops, int) {
        ops.normalize(*residual, {norm.get(), kEpsilon}, *in);
      });
    }
    const auto out = bench.output(tokens, setup.hidden, kNormalized);
    const auto call = [=, source = layer](Operations& ops, int number) {
      ops.experts_add_normalize(*inputs[number], *experts, *residual, {norm.get(), kEpsilon}, *out);
    };
    const double used = shape.experts * (1 - std::pow(1 - static_cast<double>(shape.active) / shape.experts, tokens));
    const double bytes = used * expert_bytes(layer->source.routed.front()) + expert_bytes(layer->source.shared) +
                         static_cast<double>(stored_bytes(layer->source.router));
    const double flops = 6.0 * tokens * setup.hidden * (shape.active * shape.width + shape.shared_width);
    runs.push_back({tokens, bytes, flops, static_cast<int>(inputs.size()), {plain_step(tokens)}, call});
  }
  return runs;
}

// Logits are read just after they are written, so they do not rotate.
Runs sampling_runs(Workbench& bench, StepOutput output, int vocabulary, const Counts& counts) {
  Runs runs;
  for (const int tokens : counts) {
    const auto logits = bench.input(kFloat, tokens, vocabulary);
    Step step = plain_step(tokens);
    for (output.row = 0; output.row < tokens; ++output.row) step.outputs.push_back(output);
    const auto call = [=](Operations& ops, int /*call*/) { ops.sample(*logits, nullptr, 0); };
    runs.push_back({tokens, 4.0 * tokens * vocabulary, 0, bench.on_gpu ? 64 : 2, {step}, call});
  }
  return runs;
}

struct GroupList {
  KernelGroup& add(std::string name, auto make_runs, auto... settings) {
    const auto prepare = [=, on_gpu = on_gpu](Backend& backend, int rounds) {
      Workbench bench{backend, on_gpu, rounds};
      return make_runs(bench, settings...);
    };
    return groups.emplace_back(KernelGroup{std::move(name), prepare});
  }
  Counts choose(const Counts& for_gpu, const Counts& for_cpu) const { return on_gpu ? for_gpu : for_cpu; }

  bool on_gpu;
  std::vector<KernelGroup> groups;
};

void add_gemm_groups(GroupList& list) {
  const auto add = [&](const char* format, int rows, int cols, const Counts& counts, int bits = 16) {
    const auto name = fmt::format("project {} {}x{}{}", format, rows, cols, bits < 16 ? fmt::format(" a{}", bits) : "");
    list.add(name, gemm_runs, format, rows, cols, counts).activation_bits = bits;
  };
  const Counts counts = list.choose({1, 4, 8, 16, 32, 64, 128, 512, 2048}, {1, 8, 128});
  for (const char* format : {"NVFP4", "Q4_K", "Q6_K", "Q8_0", "FP8_BLOCK", "BF16"}) {
    add(format, list.on_gpu ? 12288 : 4096, 4096, counts);
  }
  if (!list.on_gpu) return;
  add("NVFP4", 4096, 4096, counts);
  add("NVFP4", 4096, 12288, counts);
  add("NVFP4", 256, 256, {256});
  add("FP8", 8192, 4096, {1, 4, 8, 16, 2048});
  add("FP8", 8192, 4096, {1, 2, 4, 8, 9, 16, 2048}, 8);
  add("FP8_BLOCK", 12288, 4096, counts, 8);
  add("FP8_BLOCK", 4096, 12288, counts, 8);
  add("NVFP4", 12288, 4096, {1, 512, 2048}, 4);
}

void add_residual_groups(GroupList& list) {
  for (const auto& [outputs, inputs] : {std::pair{128, 4096}, {32, 4096}, {24, 8192}}) {
    list.add(fmt::format("project_floats {}x{}", outputs, inputs), float_gemm_runs, outputs, inputs, Counts{1, 4, 16});
  }
  const Counts counts = list.choose({1, 4, 64, 2048}, {1, 64});
  list.add("project_floats 24x16384", float_gemm_runs, 24, 16384, counts);
  list.add("streams between sublayers 4096", junction_runs, 4096, counts);
  list.add("add_branch 5376", branch_runs, 5376, counts);
  for (const GroupShape& shape : {GroupShape{2, 8192, 128, 0, 128}, {64, 512, 256, 0, 256}, {64, 256, 512, 0, 512}}) {
    list.add(fmt::format("project_groups {}x{}x{}", shape.groups, shape.outputs, shape.inputs), grouped_runs, shape,
             counts);
  }
}

void add_mixer_groups(GroupList& list) {
  std::vector<AttentionShape> shapes = {{16, 4, 256, 64, false, true, 0.0625F}};
  if (list.on_gpu) {
    shapes.push_back({32, 8, 128, 128, false, false, 0.088F});
    shapes.push_back(
        {.heads = 32, .kv_heads = 16, .head_size = 256, .rotary_size = 256, .score_scale = 0.0625F, .window = 1024});
    shapes.push_back({32, 4, 512, 512, false, false, 0.044F});
  }
  for (const AttentionShape& shape : shapes) {
    const auto name = fmt::format("attend {}/{}x{}{}", shape.heads, shape.kv_heads, shape.head_size,
                                  shape.window > 0 ? " window" : "");
    for (const int length : list.choose({2048, 16384}, {512})) {
      list.add(name + " prefill", attention_runs, shape, length, false);
    }
    for (const int length : list.choose({2048, 32768}, {1024})) {
      list.add(fmt::format("{} decode at {}", name, length), attention_runs, shape, length, true);
    }
  }
  if (list.on_gpu) {
    list.add("attend 16/4x256 prompts of 1024", attention_batch_runs, shapes[0], 0, 1024, Counts{8});
    list.add("attend 16/4x256 batch at 600", attention_batch_runs, shapes[0], 600, 1, Counts{16, 64, 256, 1024});
  }
  const auto add_delta = [&](const char* name, const DeltaShape& shape) {
    const auto add = [&](const char* work, int decoding, int prompt_rows, const Counts& counts) {
      list.add(fmt::format("delta_rule {} {}", name, work), delta_runs, shape, decoding, prompt_rows, counts);
    };
    add("prefill", 0, INT_MAX, list.choose({512, 2048, 8192}, {512}));
    add("decode", INT_MAX, 0, list.choose({1, 4, 8, 16, 64, 256}, {1}));
    if (!list.on_gpu || shape.has_channel_decay()) return;
    add("prompts of 128", 0, 128, {4096});
    add("prompts of 1024", 0, 1024, {4096});
    add("256 and a prompt", 256, INT_MAX, {256 + 2048});
  };
  add_delta("32/16x128", {16, 32, 128});
  add_delta("KDA 32x128", {32, 32, 128, false, 128});
  if (list.on_gpu) add_delta("KDA 64x128 bounded", {64, 64, 128, false, 128, -5});
  constexpr LatentShape kKimiLinear{32, 512, 128, 64, 128, 0.072F};
  constexpr LatentShape kGlmFlash{64, 512, 256, 0, 256, 0.0625F, {32, 128, 4, 512}};
  for (const LatentShape& shape : {kKimiLinear, kGlmFlash}) {
    const auto name = fmt::format("latent {} {}x512", shape.indexer.heads > 0 ? "sparse" : "dense", shape.heads);
    const auto add = [&](const char* work, int context, const Counts& counts, int rows) {
      list.add(fmt::format("{} {} at {}", name, work, context), latent_runs, shape, context, rows, counts);
    };
    add("decode", 4096, list.choose({1, 4, 8, 32, 64, 256}, {1}), 1);
    add("prefill", 0, {1}, list.on_gpu ? 2048 : 128);
    if (!list.on_gpu) continue;
    add("decode", 32768, {1, 8}, 1);
    add("decode", 131072, {1, 2}, 1);
    add("prefill", 32768, {1}, 2048);
  }
}

}  // namespace

std::vector<KernelGroup> kernel_groups(const Backend& backend, const NameFilter& filter) {
  GroupList list{backend.info().name == "cuda"};
  add_gemm_groups(list);
  add_residual_groups(list);
  add_mixer_groups(list);
  const check::ExpertSetup wide{"NVFP4", "NVFP4", 4096, {64, 8, 2048}};
  const check::ExpertSetup many{"NVFP4", "NVFP4", 2048, {256, 8, 512, 512}};
  if (list.on_gpu) list.add(wide.name(), expert_runs, wide, Counts{1, 4});
  const Counts counts = list.choose({1, 4, 16, 64, 256, 2048, 8192}, {1, 64});
  list.add(many.name(), expert_runs, many, counts);
  const check::ExpertSetup fp8{"FP8_BLOCK", "FP8_BLOCK", many.hidden, many.shape};
  if (list.on_gpu) list.add(fp8.name() + " a8", expert_runs, fp8, counts).activation_bits = 8;
  const StepOutput filtered{.temperature = 0.7F, .top_k = 20, .top_p = 0.8F};
  list.add("sample 248320 greedy", sampling_runs, StepOutput{}, 248320, list.choose({1, 64}, {1}));
  list.add("sample 248320 temperature", sampling_runs, StepOutput{.temperature = 1}, 248320,
           list.choose({1, 256}, {1}));
  list.add("sample 248320 top_k top_p", sampling_runs, filtered, 248320, list.choose({1, 64}, {1}));
  const StepOutput processed{.temperature = 0.8F, .processed_logprobs = true};
  list.add("sample 248320 processed", sampling_runs, processed, 248320, list.choose({1, 64}, {1}));
  const StepOutput scored{.forced = 0, .top_logprobs = kMaxTopLogprobs, .keep_rank = true};
  list.add("sample 248320 top 128 ranked", sampling_runs, scored, 248320, list.choose({1, 64}, {1}));
  std::erase_if(list.groups, [&](const KernelGroup& group) { return !filter.admits(group.name); });
  if (list.groups.empty()) fail<UsageError>("no kernel matches; names look like 'project NVFP4' and 'attend'");
  return list.groups;
}

}  // namespace lockstep
