#include "backend/cuda/cuda_backend.h"

#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/delta/delta_rule.h"
#include "backend/cuda/moe/moe.h"
#include "backend/cuda/gemm/block_diagonal/block_diagonal.h"
#include "backend/cuda/runtime/inspection.h"
#include "backend/cuda/sampling/arguments.h"
#include "backend/cuda/mla/mla.h"
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/residual/residual.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep {
namespace cuda {
namespace {

constexpr int kPreferredStepRows = 2048;
// Driver modules, graphs and local memory.
constexpr int64_t kDriverBytes = int64_t{256} << 20;

int64_t mixer_spill_bytes(const CacheShape& shape, int step_rows) {
  return std::max({attention_spill_bytes(shape, step_rows), delta_spill_bytes(shape, step_rows),
                   latent_spill_bytes(shape, step_rows)});
}

// Each method that reaches the GPU selects it first. Operations run inside launch(), which has done so.
class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, const BackendOptions& options) : gpu_(device, options) {}
  ~CudaBackend() override {
    teardown_.emplace(gpu_.device());
    cudaStreamSynchronize(gpu_.stream());
  }

  BackendInfo info() const override {
    return {.name = "cuda",
            .hardware = gpu_.name(),
            .numerics = fmt::format("cuda-2-sm{}{}", gpu_.architecture(), numerics_suffix(input_rule(gpu_))),
            .has_host_tier = true,
            .preferred_step_rows = kPreferredStepRows};
  }

  int64_t free_bytes() const override {
    const DeviceScope scope(gpu_.device());
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "reporting its memory");
    return static_cast<int64_t>(free);
  }
  int64_t matrix_bytes(const MatrixSource& source) const override {
    return DeviceMatrix::bytes_for(source, input_rule(gpu_));
  }
  int64_t grouped_bytes(const GroupShape& shape) const override { return cuda::grouped_bytes(shape); }
  int64_t rows_bytes(RowsKind kind, int capacity, int width) const override {
    return DeviceRows::bytes_for(kind, capacity, width);
  }
  int64_t page_bytes(const CacheShape& shape) const override { return DeviceCache::page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return DeviceCache::slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& shape, int step_rows) const override {
    return mixer_spill_bytes(shape, step_rows) + kDriverBytes;
  }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    const DeviceScope scope(gpu_.device());
    auto matrix = std::make_unique<DeviceMatrix>(gpu_, packer_, source, input_rule(gpu_));
    if (matrix->gated && matrix->panels.size() > 1) {
      spill_row_bytes_ = std::max(spill_row_bytes_, int64_t{2} * DeviceRows::stride_for(matrix->outputs));
      reserve_spill();
    }
    return matrix;
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    const DeviceScope scope(gpu_.device());
    return cuda::make_grouped(gpu_, shape, values);
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override {
    const DeviceScope scope(gpu_.device());
    return std::make_unique<DeviceVector>(gpu_, values);
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    const DeviceScope scope(gpu_.device());
    most_rows_ = std::max(most_rows_, capacity);
    reserve_spill();
    return std::make_unique<DeviceRows>(gpu_, kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    const DeviceScope scope(gpu_.device());
    auto cache = std::make_unique<DeviceCache>(gpu_, shape, capacity);
    runner_.plan_for(shape);
    cache_shapes_.push_back(shape);
    reserve_spill();
    return cache;
  }

  void launch(const Step& step, int program_id, const std::function<void()>& program) override {
    const DeviceScope scope(gpu_.device());
    runner_.launch(step, program_id, program);
  }
  StepResult collect() override {
    const DeviceScope scope(gpu_.device());
    return runner_.collect();
  }

  void embed(const Matrix& table, Rows& stream) override {
    const DeviceMatrix& matrix = device_matrix(table);
    if (matrix.panels.size() != 1 || matrix.gated) fail("an embedding table must be one plain matrix");
    const int tokens = static_cast<int>(runner_.step().tokens.size());
    runner_.require([this, vocabulary = matrix.outputs] {
      const int limit = runner_.image().token_limit;
      if (limit > vocabulary) fail("token {} is outside a vocabulary of {}", limit - 1, vocabulary);
    });
    const PackedPanel& panel = matrix.panels[0];
    const EmbedArgs args{.slabs = panel.slabs,
                         .row_terms = panel.row_terms,
                         .slabs_per_tile = panel.shape.slabs,
                         .tokens = runner_.on_device<TokenId>(runner_.image().tokens),
                         .drawn = runner_.drawn(),
                         .stream = device_rows(stream).floats()};
    runner_.will_write(stream, tokens, matrix.inputs);
    products_.launch_embed(args, panel, tokens);
  }

  void normalize(const Rows& stream, const Norm& norm, Rows& normalized) override {
    products_.normalize(device_rows(stream), norm, device_rows(normalized));
  }
  void project(const Rows& in, const Matrix& matrix, Rows& out) override {
    products_.project(device_rows(in), device_matrix(matrix), device_rows(out));
  }
  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    products_.project_gated(device_rows(in), device_matrix(matrix), device_rows(out));
  }
  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& stream, const Norm& norm,
                             Rows& normalized) override {
    products_.project_add_normalize(device_rows(in), device_matrix(matrix), device_rows(stream), norm,
                                    device_rows(normalized));
  }
  void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) override {
    cuda::attend(gpu_, runner_, device_rows(projected), weights, static_cast<DeviceCache&>(cache), device_rows(out));
  }
  void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) override {
    cuda::delta_rule(gpu_, runner_, device_rows(projected), nullptr, weights, static_cast<DeviceCache&>(cache),
                     device_rows(out));
  }
  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override {
    cuda::delta_rule(gpu_, runner_, device_rows(projected), &device_rows(gates), weights,
                     static_cast<DeviceCache&>(cache), device_rows(out));
  }
  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override {
    cuda::attend_latent(gpu_, runner_, device_rows(queries), device_rows(absorbed), device_rows(keys), weights,
                        static_cast<DeviceCache&>(cache), device_rows(out));
  }
  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override {
    cuda::project_groups(gpu_, runner_, device_rows(in), matrix, device_rows(out));
  }

  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override {
    streams_.project_floats(in, matrix, out);
  }
  void scale(Rows& rows, float factor) override { streams_.scale(rows, factor); }
  void soft_cap(Rows& rows, float cap) override { streams_.soft_cap(rows, cap); }
  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    streams_.merge_branches(branch, norm, other, other_norm);
  }
  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& stream, float factor, const Norm& norm,
                  Rows& normalized) override {
    streams_.add_branch(branch, branch_norm, stream, factor, norm, normalized);
  }
  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& stream, const Norm& norm,
                      Rows& normalized) override {
    streams_.gather_streams(streams, weights, mixing, stream, norm, normalized);
  }
  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    streams_.scatter_streams(branch, mixing, streams);
  }

  void join_draft_input(const Rows& embedded_stream, const Norm& embedding_norm, const Rows& source_stream,
                        const Norm& source_norm, const Norm& hidden_norm, Rows& out) override {
    const int width = embedded_stream.width;
    if (runner_.image().source_rows.count != embedded_stream.count)
      fail("a draft step needs one source row for each token");
    if (source_stream.width != width || width % kSlabCols != 0)
      fail("a draft head cannot join rows of {} values", width);
    runner_.require([this, &source_stream] {
      const int limit = runner_.image().source_row_limit;
      if (limit > source_stream.capacity) fail("a step names row {} of {}", limit - 1, source_stream.capacity);
    });
    const JoinArgs args{.embedded = device_rows(embedded_stream).floats(),
                        .source = device_rows(source_stream).floats(),
                        .source_rows = runner_.on_device<int32_t>(runner_.image().source_rows),
                        .width = width,
                        .embedding_norm = norm_args(embedding_norm, width),
                        .source_norm = norm_args(source_norm, width),
                        .hidden_norm = norm_args(hidden_norm, width),
                        .out = device_rows(out).activations()};
    runner_.will_write(out, embedded_stream.count, 2 * width);
    gpu_.launch(join_kernel(), {embedded_stream.count, 1, 1024}, args, {"join"});
  }

  void select_outputs(const Rows& normalized, int first, int count, Rows& selected) override {
    runner_.require([this, first, count, rows = normalized.count] {
      for (const StepOutput& output : outputs(first, count)) {
        if (output.row < 0 || output.row >= rows) fail("a step names row {} of {}", output.row, rows);
      }
    });
    const DeviceRows& from = device_rows(normalized);
    const SelectArgs args{.outputs = runner_.on_device<StepOutput>(runner_.image().outputs) + first,
                          .rows = from.activations(),
                          .token_scales = from.token_scales,
                          .stride = from.stride(),
                          .selected = device_rows(selected).activations(),
                          .selected_scales = device_rows(selected).ready_scales()};
    runner_.will_write(selected, count, normalized.width, {.ready = args.selected_scales});
    gpu_.launch(select_kernel(), {count, 1, 576}, args, {"select"});
  }

  void sample(const Rows& logits, int first) override {
    const int vocabulary = logits.width;
    if (vocabulary > kMaxVocabulary) fail("the CUDA back end samples from at most {} tokens", kMaxVocabulary);
    runner_.require([this, first, count = logits.count, vocabulary] {
      for (const StepOutput& output : outputs(first, count)) check_output(output, runner_.step(), vocabulary);
    });
    float* kept = runner_.kept_logits(vocabulary);
    const SampleArgs args{.logits = device_rows(logits).floats(),
                          .stride = device_rows(logits).stride(),
                          .vocabulary = vocabulary,
                          .outputs = runner_.on_device<StepOutput>(runner_.image().outputs) + first,
                          .pool = runner_.sampling_pool(),
                          .samples = runner_.samples() + first,
                          .drawn = runner_.drawn() + first,
                          .kept_logits = kept == nullptr ? nullptr : kept + int64_t{first} * vocabulary};
    gpu_.launch(sample_kernel(), kSampleBlocks, logits.count, args, {"sample", 4.0 * logits.count * vocabulary});
  }

  int64_t experts_bytes(const ExpertsSource& source) const override { return DeviceExperts::bytes_for(source); }
  int64_t experts_workspace_bytes(const ExpertsSource& source, int step_rows) const override {
    return ExpertRunner::workspace_bytes(source, step_rows);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    const DeviceScope scope(gpu_.device());
    std::unique_ptr<Experts> experts = experts_.make(source);
    reserve_spill();
    return experts;
  }
  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& stream, const Norm& norm,
                             Rows& normalized) override {
    experts_.add_normalize(device_rows(in), experts, device_rows(stream), norm, device_rows(normalized));
  }
  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override {
    experts_.mix(device_rows(in), device_rows(routed_by), experts, device_rows(branch));
  }
  ExpertTraffic expert_traffic() override {
    const DeviceScope scope(gpu_.device());
    return experts_.traffic();
  }

  void write_rows(std::span<const float> values, Rows& rows) override {
    const DeviceScope scope(gpu_.device());
    upload_rows(gpu_, values, device_rows(rows));
  }
  std::vector<float> read_rows(const Rows& rows) override {
    const DeviceScope scope(gpu_.device());
    return download_rows(gpu_, device_rows(rows));
  }
  double measure_read_ceiling() override {
    const DeviceScope scope(gpu_.device());
    return measure_read_rate(gpu_, free_bytes());
  }
  int64_t replayed_steps() const override { return runner_.replayed(); }
  void start_profile() override { runner_.start_profile(); }
  std::vector<OperationTime> finish_profile() override { return runner_.finish_profile(); }

 private:
  std::span<const StepOutput> outputs(int first, int count) const {
    const std::vector<StepOutput>& all = runner_.step().outputs;
    if (first < 0 || count < 0 || first + count > std::ssize(all)) fail("a step has no output {}", first + count - 1);
    return std::span(all).subspan(first, count);
  }

  void reserve_spill() {
    int64_t bytes = std::max(most_rows_ * spill_row_bytes_, experts_.spill_bytes(most_rows_));
    for (const CacheShape& shape : cache_shapes_) bytes = std::max(bytes, mixer_spill_bytes(shape, most_rows_));
    gpu_.reserve_spill(bytes);
  }

  std::optional<DeviceScope> teardown_;  // first, so that it outlasts the other members
  Gpu gpu_;
  Packer packer_{gpu_};
  StepRunner runner_{gpu_};
  Products products_{gpu_, runner_};
  Streams streams_{gpu_, runner_, products_};
  ExpertRunner experts_{gpu_, runner_, packer_, products_};
  std::vector<CacheShape> cache_shapes_;
  int most_rows_ = 0;
  int64_t spill_row_bytes_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  const int device = options.gpu ? *options.gpu : cuda::current_device();
  const cuda::DeviceScope scope(device);
  return std::make_unique<cuda::CudaBackend>(device, options);
}

}  // namespace lockstep
