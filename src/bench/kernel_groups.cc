#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "bench/kernel_timer.h"
#include "check/attention/attention.h"
#include "check/delta/delta.h"
#include "check/moe/moe.h"

namespace lockstep {
namespace {

using check::plain_step;
using check::Random;
using Runs = std::vector<KernelRun>;
using Counts = std::vector<int>;

constexpr int kChunkRows = 2048;

bool is_gpu(const Backend& backend) { return backend.info().name == "cuda"; }

int copies_for(int64_t bytes, int most) {
  return static_cast<int>(std::min<int64_t>(kRotationBytes / bytes + 1, most));
}

// A GPU passes over the copies often enough to hide the cost of a step. With many tokens a CPU waits for its
// arithmetic and not for memory, so it need not visit them all.
int calls_for(const Backend& backend, int copies, int tokens) {
  if (is_gpu(backend)) return copies * std::clamp(1024 / copies, 1, tokens > 128 ? 2 : 16);
  return std::clamp(copies * 4 / tokens, 1, copies);
}

auto every_round(std::vector<Step> steps) {
  return [steps = std::move(steps)](int /*round*/) { return steps; };
}

struct Matrices {
  std::vector<check::Weights> weights;
  std::vector<std::unique_ptr<Matrix>> packed;
};

Runs gemm_runs(Backend& backend, const std::string& format, int rows, int cols, const Counts& counts) {
  Random random(0);
  const auto copies = std::make_shared<Matrices>();
  const auto add_weights = [&] { copies->weights.emplace_back(check::weight_format(format), rows, cols, random); };
  add_weights();
  const int64_t bytes = stored_bytes(copies->weights.front().view);
  for (int copy = 0; copy < copies_for(bytes, 1024); ++copy) {
    if (copy > 0 && !is_gpu(backend)) add_weights();  // A CPU may compute straight from the source.
    copies->packed.push_back(backend.make_matrix({{copies->weights.back().view}}));
  }
  Runs runs;
  for (const int tokens : counts) {
    const auto in = normal_rows(backend, random, RowsKind::kActivation, tokens, cols);
    const std::shared_ptr<Rows> out = backend.make_rows(RowsKind::kActivation, tokens, rows);
    runs.push_back(
        {tokens, static_cast<double>(bytes), 2.0 * tokens * rows * cols,
         calls_for(backend, static_cast<int>(copies->packed.size()), tokens), every_round({plain_step(tokens)}),
         [=](Operations& ops, int call) { ops.project(*in, *copies->packed[call % copies->packed.size()], *out); }});
  }
  return runs;
}

KernelRun attention_run(Backend& backend, const AttentionShape& shape, int length, bool decodes) {
  Random random(0);
  const int pages = length / kPageTokens + 1;
  const int seen = shape.window > 0 ? std::min(shape.window, length) : length;
  const int64_t bytes = backend.page_bytes({{{shape.heads, shape.kv_heads, shape.head_size}}}) * seen / kPageTokens;
  const int layers = decodes ? copies_for(bytes, is_gpu(backend) ? 64 : 4) : is_gpu(backend) ? 8 : 1;
  const std::shared_ptr<Cache> cache = backend.make_cache({std::vector(layers, shape)}, {.pages = pages, .slots = 1});
  const auto layer = std::make_shared<check::TestAttention>(backend, random, shape, true, 0);
  const auto attend_over = [&](int rows) {
    const auto in = normal_rows(backend, random, RowsKind::kActivation, rows, shape.projected_width());
    const std::shared_ptr<Rows> out = backend.make_rows(RowsKind::kActivation, rows, shape.output_width());
    return [=](Operations& ops, int call) {
      layer->weights.layer = call % layers;
      ops.attend(*in, layer->weights, *cache, *out);
    };
  };
  const int chunk = std::min(length, kChunkRows);
  std::vector<Step> prefill;
  for (int position = 0; position < length; position += chunk) {
    prefill.push_back(sequences_step(1, position, chunk, pages));
  }
  const double flops_per_key = 4.0 * shape.output_width();
  if (!decodes) {
    const double flops = flops_per_key * seen * (length - seen / 2.0);
    return {length, static_cast<double>(bytes), flops, layers, every_round(prefill), attend_over(chunk)};
  }
  const auto fill = attend_over(chunk);
  for (const Step& step : prefill) {
    backend.launch(step, 0, [&](Operations& ops) {
      for (int call = 0; call < layers; ++call) fill(ops, call);
    });
    backend.collect();
  }
  const int calls = calls_for(backend, layers, 1);
  const auto steps = every_round({sequences_step(1, length, 1, pages)});
  return {1, static_cast<double>(bytes), flops_per_key * seen, calls, steps, attend_over(1)};
}

// Each round moves its sequences on, because a state cannot be read twice.
KernelRun delta_run(Backend& backend, const DeltaShape& shape, int sequences, int rows, int rounds) {
  Random random(0);
  const int64_t values = int64_t{sequences} * shape.output_width() * shape.head_size;
  const int layers = rows == 1 ? copies_for(values, is_gpu(backend) ? 256 : 64) : is_gpu(backend) ? 16 : 1;
  const std::shared_ptr<Cache> cache =
      backend.make_cache({.delta_layers = std::vector(layers, shape)}, {.slots = sequences});
  const auto layer = std::make_shared<check::TestDelta>(backend, random, shape, 0.15F, 0);
  const int tokens = sequences * rows;
  const auto in = normal_rows(backend, random, RowsKind::kActivation, tokens, shape.projected_width());
  const auto gates = shape.has_channel_decay()
                         ? normal_rows(backend, random, RowsKind::kActivation, tokens, 2 * shape.output_width())
                         : nullptr;
  const std::shared_ptr<Rows> out = backend.make_rows(RowsKind::kActivation, tokens, shape.output_width());
  const int pages = ceil_div(rounds * rows, kPageTokens);
  return {tokens,
          static_cast<double>(values * sizeof(float)),
          6.0 * rows * static_cast<double>(values),
          layers,
          [=](int round) { return std::vector{sequences_step(sequences, round * rows, rows, pages)}; },
          [=](Operations& ops, int call) {
            layer->weights.layer = call;
            if (gates != nullptr) return ops.channel_delta_rule(*in, *gates, layer->weights, *cache, *out);
            ops.delta_rule(*in, layer->weights, *cache, *out);
          }};
}

int64_t expert_bytes(const ExpertSource& expert) {
  return stored_bytes(expert.gate) + stored_bytes(expert.up) + stored_bytes(expert.down);
}

// One layer, far larger than the cache, meets other tokens at each call. Routing and the norm are timed too.
Runs expert_runs(Backend& backend, const check::ExpertSetup& setup, const Counts& counts) {
  Random random(0);
  const check::TestExperts small(random, {setup.format, setup.down_format, 256, {2, 1, 256}});
  if (const Support support = backend.supports(small.needs()); !support) {
    log_warning("skipped {}: {}", setup.name(), support.obstacle);
    return {};
  }
  const auto layer = std::make_shared<check::TestExperts>(random, setup);
  const std::shared_ptr<Experts> experts = backend.make_experts(layer->source);
  const std::shared_ptr<Vector> norm = backend.make_vector(random.uniform_vector(setup.hidden, 0.5F, 1.5F));
  const ExpertShape& shape = setup.shape;
  Runs runs;
  for (const int tokens : counts) {
    std::vector<std::shared_ptr<Rows>> inputs(std::clamp(128 / tokens, 2, 64));
    std::shared_ptr<Rows> residual;
    for (std::shared_ptr<Rows>& in : inputs) {
      residual = normal_rows(backend, random, RowsKind::kFloat, tokens, setup.hidden);
      in = backend.make_rows(RowsKind::kNormalized, tokens, setup.hidden);
      backend.launch(plain_step(tokens), 0, [&](Operations& ops) {
        ops.normalize(*residual, {norm.get(), 1e-6F}, *in);
      });
      backend.collect();
    }
    const std::shared_ptr<Rows> out = backend.make_rows(RowsKind::kNormalized, tokens, setup.hidden);
    const double used = shape.experts * (1 - std::pow(1 - static_cast<double>(shape.active) / shape.experts, tokens));
    const double bytes = used * static_cast<double>(expert_bytes(layer->source.routed.front())) +
                         static_cast<double>(expert_bytes(layer->source.shared) + stored_bytes(layer->source.router));
    runs.push_back({tokens, bytes, 6.0 * tokens * setup.hidden * (shape.active * shape.width + shape.shared_width),
                    static_cast<int>(inputs.size()), every_round({plain_step(tokens)}),
                    [=, source = layer](Operations& ops, int call) {
                      ops.experts_add_normalize(*inputs[call], *experts, *residual, {norm.get(), 1e-6F}, *out);
                    }});
  }
  return runs;
}

// Logits are read just after they are written, so they do not rotate.
Runs sampling_runs(Backend& backend, StepOutput output, int vocabulary, const Counts& counts) {
  Random random(0);
  Runs runs;
  for (const int tokens : counts) {
    const auto logits = normal_rows(backend, random, RowsKind::kFloat, tokens, vocabulary);
    Step step = plain_step(tokens);
    for (output.row = 0; output.row < tokens; ++output.row) step.outputs.push_back(output);
    runs.push_back({tokens, 4.0 * tokens * vocabulary, 0, is_gpu(backend) ? 64 : 2, every_round({step}),
                    [=](Operations& ops, int /*call*/) { ops.sample(*logits, 0); }});
  }
  return runs;
}

void add_gemm_groups(std::vector<KernelGroup>& groups, bool on_gpu) {
  const auto add = [&](const char* format, int rows, int cols, const Counts& counts, int bits = 16) {
    groups.push_back({fmt::format("project {} {}x{}{}", format, rows, cols, bits < 16 ? fmt::format(" a{}", bits) : ""),
                      [=](Backend& backend, int) { return gemm_runs(backend, format, rows, cols, counts); }, bits});
  };
  const Counts counts = on_gpu ? Counts{1, 4, 8, 16, 32, 64, 128, 512, 2048} : Counts{1, 8, 128};
  for (const char* format : {"NVFP4", "Q4_K", "Q6_K", "Q8_0", "FP8_BLOCK", "BF16"}) {
    add(format, on_gpu ? 12288 : 4096, 4096, counts);
  }
  if (on_gpu) {
    add("NVFP4", 4096, 4096, counts);
    add("NVFP4", 4096, 12288, counts);
    add("NVFP4", 256, 256, {256});
    add("FP8", 8192, 4096, {1, 4, 8, 16, 2048});
    add("FP8", 8192, 4096, {1, 2, 4, 8, 9, 16, 2048}, 8);
    add("FP8_BLOCK", 12288, 4096, counts, 8);
    add("FP8_BLOCK", 4096, 12288, counts, 8);
    add("NVFP4", 12288, 4096, {1, 512, 2048}, 4);
  }
}

void add_mixer_groups(std::vector<KernelGroup>& groups, bool on_gpu) {
  const auto add_attention = [&](const AttentionShape& shape, int length, bool decodes) {
    groups.push_back(
        {fmt::format("attend {}/{}x{}{} {}", shape.heads, shape.kv_heads, shape.head_size,
                     shape.window > 0 ? " window" : "", decodes ? fmt::format("decode at {}", length) : "prefill"),
         [=](Backend& backend, int) { return Runs{attention_run(backend, shape, length, decodes)}; }});
  };
  std::vector<AttentionShape> shapes = {{16, 4, 256, 64, false, true, 0.0625F}};
  if (on_gpu) {
    shapes.push_back({32, 8, 128, 128, false, false, 0.088F});
    shapes.push_back(
        {.heads = 32, .kv_heads = 16, .head_size = 256, .rotary_size = 256, .score_scale = 0.0625F, .window = 1024});
    shapes.push_back({32, 4, 512, 512, false, false, 0.044F});
  }
  for (const AttentionShape& shape : shapes) {
    for (const int length : on_gpu ? Counts{2048, 16384} : Counts{512}) add_attention(shape, length, false);
    for (const int length : on_gpu ? Counts{2048, 32768} : Counts{1024}) add_attention(shape, length, true);
  }
  const auto add_delta = [&](const char* name, const DeltaShape& shape, bool decodes) {
    const Counts counts = decodes ? (on_gpu ? Counts{1, 64} : Counts{1}) : (on_gpu ? Counts{512, 2048} : Counts{512});
    groups.push_back(
        {fmt::format("delta_rule {} {}", name, decodes ? "decode" : "prefill"), [=](Backend& backend, int rounds) {
           Runs runs;
           for (const int count : counts) {
             runs.push_back(delta_run(backend, shape, decodes ? count : 1, decodes ? 1 : count, rounds));
           }
           return runs;
         }});
  };
  for (const bool decodes : {false, true}) {
    add_delta("32/16x128", {16, 32, 128}, decodes);
    add_delta("KDA 32x128", {32, 32, 128, false, 128}, decodes);
    if (on_gpu) add_delta("KDA 64x128 bounded", {64, 64, 128, false, 128, -5}, decodes);
  }
}

}  // namespace

std::vector<KernelGroup> kernel_groups(const Backend& backend, const NameFilter& filter) {
  const bool on_gpu = is_gpu(backend);
  std::vector<KernelGroup> groups;
  add_gemm_groups(groups, on_gpu);
  add_residual_groups(groups, on_gpu);
  add_mixer_groups(groups, on_gpu);
  add_mla_groups(groups, on_gpu);
  const auto add_experts = [&](const check::ExpertSetup& setup, const Counts& counts) {
    groups.push_back({setup.name(), [=](Backend& device, int) { return expert_runs(device, setup, counts); }});
  };
  if (on_gpu) add_experts({"NVFP4", "NVFP4", 4096, {64, 8, 2048}}, {1, 4});
  add_experts({"NVFP4", "NVFP4", 2048, {256, 8, 512, 512}}, on_gpu ? Counts{1, 4, 64, 2048} : Counts{1, 64});
  const auto add_sampling = [&](const char* name, const StepOutput& output) {
    const Counts counts = on_gpu ? Counts{1, 64} : Counts{1};
    groups.push_back({fmt::format("sample 248320 {}", name),
                      [=](Backend& device, int) { return sampling_runs(device, output, 248320, counts); }});
  };
  add_sampling("greedy", {});
  add_sampling("top_k top_p", {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F});
  std::erase_if(groups, [&](const KernelGroup& group) { return !filter.admits(group.name); });
  if (groups.empty()) fail<UsageError>("no kernel matches; names look like 'project NVFP4' and 'attend'");
  return groups;
}

}  // namespace lockstep
