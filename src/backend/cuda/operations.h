#pragma once

#include <optional>

#include "backend/cuda/gemm/fp32/arguments.h"
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/residual/branch_arguments.h"
#include "backend/cuda/runtime/step_runner.h"
#include "backend/cuda/streams/host_lookups.h"
#include "backend/cuda/vision/vision.h"
#include "backend/operations.h"

namespace lockstep::cuda {

// Each operation checks its arguments, plans, and launches its kernels on the GPU's stream. None allocates or waits,
// so all can be recorded into a CUDA graph. Each is defined in its own folder, beside its plan and kernels.
class CudaOperations final : public Operations {
 public:
  CudaOperations(Gpu& gpu, StepRunner& runner) : gpu_(gpu), runner_(runner) {}

  // gemm/
  void project(const Rows& in, const Matrix& matrix, Rows& out) override;
  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override;
  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                             Rows& normalized) override;
  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override;
  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override;
  // attention/, indexed/, mla/ and delta/
  void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) override;
  void attend_shared(const Rows& queries, const Rows& projected, const AttentionWeights& weights, bool is_last,
                     Cache& cache, Rows& out) override;
  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override;
  void attend_indexed(const Rows& projected, const IndexedWeights& weights, Cache& cache, Rows& out) override;
  void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) override;
  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override;
  // moe/
  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override;
  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                             Rows& normalized) override;
  ExpertTraffic expert_traffic();
  // residual/
  void embed(const Matrix& table, Rows& residual) override;
  void place_embeddings(Rows& residual) override;
  void join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                        const Norm& hidden_norm, Rows& out) override;
  void gate_embeddings(const Rows& context, const Norm& norm, const Rows& embedded, float factor, int part,
                       Rows& gate) override;
  void normalize(const Rows& residual, const Norm& norm, Rows& normalized) override;
  void keep_hidden(const Rows& residual, const Norm& norm) override;
  void scale(Rows& residual, float factor) override;
  void soft_cap(Rows& logits, float cap) override;
  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override;
  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                  Rows& normalized) override;
  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual, const Norm& norm,
                      Rows& normalized) override;
  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override;
  // streams/
  void start_streams(const StreamParts& parts, const Rows* common, Rows& streams, const Norm& norm,
                     Rows& normed) override;
  void add_to_streams(const Rows& branch, const Rows& low, Rows& streams, const Norm& norm, Rows& normed) override;
  void blend_streams(const Rows& normed, const Rows& low, const GroupedMatrix& up, Rows* blended, Rows& input) override;
  void join_draft_stream(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                         int stream, Rows& left, Rows& right) override;
  void look_up_ngrams(const NgramWeights& weights, Cache& cache, Rows& out) override;
  void add_ngrams(const Rows& projected, const NgramWeights& weights, Cache& cache, Rows& streams, const Norm& norm,
                  Rows& normed) override;
  // vision/
  VisionOperations* vision() override { return vision_.get(); }
  // sampling/
  void hold_rows(const Rows& normalized, Rows& held) override;
  void select_outputs(const Rows& normalized, const Rows* held, int first, int count, Rows& selected) override;
  void count_tokens(Rows& counts) override;
  void sample(const Rows& logits, const Rows* counts, int first) override;

 private:
  // Checks the rows of an RMSNorm, and marks `normalized` as written with ready scales.
  NormalizeArgs prepare_normalize(const Rows& residual, const Norm& norm, Rows& normalized);
  // For decode, where a row's columns are spread over blocks. Returns where they leave their sums of squares, from
  // which the reader of `normalized` computes the scales.
  float* defer_scales(Rows& normalized, const Norm& norm);
  void launch_normalize(const NormalizeArgs& args, int tokens);

  // Hyper-connections in decode: a scatter and the FP32 GEMM of its result are held back for the gather that follows.
  bool hold_for_gather(const Fp32GemmArgs& gemm);
  void launch_held();
  void launch_fused_gather(const GatherStreamsArgs& gather);

  Gpu& gpu_;
  StepRunner& runner_;
  Gemms gemms_{gpu_};
  HostLookups lookups_{gpu_};
  Buffer traffic_ = gpu_.allocate(sizeof(ExpertTraffic));
  ScatterArgs held_scatter_;
  std::optional<Fp32GemmArgs> held_gemm_;
  std::unique_ptr<VisionOperations> vision_ = make_vision_operations(gpu_, runner_);
};

}  // namespace lockstep::cuda
