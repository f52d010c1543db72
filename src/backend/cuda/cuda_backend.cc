#include "backend/cuda/cuda_backend.h"

#include <algorithm>

#include "backend/cuda/attention/attention.h"
#include "backend/cuda/delta/delta_rule.h"
#include "backend/cuda/gemm/block_diagonal/block_diagonal.h"
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/mla/mla.h"
#include "backend/cuda/moe/moe.h"
#include "backend/cuda/residual/residual.h"
#include "backend/cuda/runtime/inspection.h"
#include "backend/cuda/sampling/arguments.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep {
namespace cuda {
namespace {

constexpr int kPreferredStepRows = 2048;
// Driver modules, graphs and local memory.
constexpr int64_t kDriverBytes = int64_t{256} << 20;

int64_t mixer_workspace_bytes(const CacheShape& shape, int step_rows) {
  return std::max({attention_workspace_bytes(shape, step_rows), delta_workspace_bytes(shape, step_rows),
                   mla_workspace_bytes(shape, step_rows)});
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
    return mixer_workspace_bytes(shape, step_rows) + kDriverBytes;
  }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    const DeviceScope scope(gpu_.device());
    auto matrix = std::make_unique<DeviceMatrix>(gpu_, packer_, source, input_rule(gpu_));
    if (matrix->gated && matrix->submatrices.size() > 1) {
      workspace_row_bytes_ = std::max(workspace_row_bytes_, int64_t{2} * DeviceRows::stride_for(matrix->outputs));
      reserve_workspace();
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
    reserve_workspace();
    return std::make_unique<DeviceRows>(gpu_, kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    const DeviceScope scope(gpu_.device());
    auto cache = std::make_unique<DeviceCache>(gpu_, shape, capacity);
    runner_.plan_for(shape);
    cache_shapes_.push_back(shape);
    reserve_workspace();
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

  void embed(const Matrix& table, Rows& residual) override {
    const DeviceMatrix& matrix = device_matrix(table);
    if (matrix.submatrices.size() != 1 || matrix.gated) fail("an embedding table must be one plain matrix");
    const int tokens = static_cast<int>(runner_.step().tokens.size());
    runner_.require([this, vocabulary = matrix.outputs] {
      const int limit = runner_.descriptor().token_limit;
      if (limit > vocabulary) fail("token {} is outside a vocabulary of {}", limit - 1, vocabulary);
    });
    const PackedSubmatrix& sub = matrix.submatrices[0];
    const EmbedArgs args{.weight_tiles = sub.weight_tiles,
                         .row_terms = sub.row_terms,
                         .k_tiles = sub.shape.k_tiles,
                         .tokens = runner_.on_device<TokenId>(runner_.descriptor().tokens),
                         .drawn = runner_.drawn(),
                         .residual = device_rows(residual).floats()};
    runner_.will_write(residual, tokens, matrix.inputs);
    gemms_.launch_embed(args, sub, tokens);
  }

  void normalize(const Rows& residual, const Norm& norm, Rows& normalized) override {
    gemms_.normalize(device_rows(residual), norm, device_rows(normalized));
  }
  void project(const Rows& in, const Matrix& matrix, Rows& out) override {
    gemms_.project(device_rows(in), device_matrix(matrix), device_rows(out));
  }
  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    gemms_.project_gated(device_rows(in), device_matrix(matrix), device_rows(out));
  }
  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                             Rows& normalized) override {
    gemms_.project_add_normalize(device_rows(in), device_matrix(matrix), device_rows(residual), norm,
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
    residual_.project_floats(in, matrix, out);
  }
  void scale(Rows& rows, float factor) override { residual_.scale(rows, factor); }
  void soft_cap(Rows& rows, float cap) override { residual_.soft_cap(rows, cap); }
  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    residual_.merge_branches(branch, norm, other, other_norm);
  }
  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                  Rows& normalized) override {
    residual_.add_branch(branch, branch_norm, residual, factor, norm, normalized);
  }
  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual, const Norm& norm,
                      Rows& normalized) override {
    residual_.gather_streams(streams, weights, mixing, residual, norm, normalized);
  }
  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    residual_.scatter_streams(branch, mixing, streams);
  }

  void join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                        const Norm& hidden_norm, Rows& out) override {
    const int width = embedded.width;
    if (runner_.descriptor().source_rows.count != embedded.count)
      fail("a draft step needs one source row for each token");
    if (source.width != width || width % kTileCols != 0) fail("a draft head cannot join rows of {} values", width);
    runner_.require([this, &source] {
      const int limit = runner_.descriptor().source_row_limit;
      if (limit > source.capacity) fail("a step names row {} of {}", limit - 1, source.capacity);
    });
    const JoinArgs args{.embedded = device_rows(embedded).floats(),
                        .source = device_rows(source).floats(),
                        .source_rows = runner_.on_device<int32_t>(runner_.descriptor().source_rows),
                        .width = width,
                        .embedding_norm = norm_args(embedding_norm, width),
                        .source_norm = norm_args(source_norm, width),
                        .hidden_norm = norm_args(hidden_norm, width),
                        .out = device_rows(out).activations()};
    runner_.will_write(out, embedded.count, 2 * width);
    gpu_.launch(join_kernel(), {embedded.count, 1, 1024}, args, {"join"});
  }

  void select_outputs(const Rows& normalized, int first, int count, Rows& selected) override {
    runner_.require([this, first, count, rows = normalized.count] {
      for (const StepOutput& output : outputs(first, count)) {
        if (output.row < 0 || output.row >= rows) fail("a step names row {} of {}", output.row, rows);
      }
    });
    const DeviceRows& from = device_rows(normalized);
    const SelectArgs args{.outputs = runner_.on_device<StepOutput>(runner_.descriptor().outputs) + first,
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
                          .outputs = runner_.on_device<StepOutput>(runner_.descriptor().outputs) + first,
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
    reserve_workspace();
    return experts;
  }
  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                             Rows& normalized) override {
    experts_.add_normalize(device_rows(in), experts, device_rows(residual), norm, device_rows(normalized));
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

  void reserve_workspace() {
    int64_t bytes = std::max(most_rows_ * workspace_row_bytes_, experts_.step_workspace_bytes(most_rows_));
    for (const CacheShape& shape : cache_shapes_) bytes = std::max(bytes, mixer_workspace_bytes(shape, most_rows_));
    gpu_.reserve_workspace(bytes);
  }

  std::optional<DeviceScope> teardown_;  // first, so that it outlasts the other members
  Gpu gpu_;
  Packer packer_{gpu_};
  StepRunner runner_{gpu_};
  Gemms gemms_{gpu_, runner_};
  ResidualOps residual_{gpu_, runner_, gemms_};
  ExpertRunner experts_{gpu_, runner_, packer_, gemms_};
  std::vector<CacheShape> cache_shapes_;
  int most_rows_ = 0;
  int64_t workspace_row_bytes_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  const int device = options.gpu ? *options.gpu : cuda::current_device();
  const cuda::DeviceScope scope(device);
  return std::make_unique<cuda::CudaBackend>(device, options);
}

}  // namespace lockstep
