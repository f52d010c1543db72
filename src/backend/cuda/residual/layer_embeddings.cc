#include "backend/cuda/residual/layer_embeddings.h"

#include "backend/common/validation.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {

void CudaOperations::gate_embeddings(const Rows& context, const Norm& norm, const Rows& embedded, float factor,
                                     int part, Rows& gate) {
  validate_parts(context, embedded, part, gate);
  const int64_t first = int64_t{part} * gate.width;
  const GateEmbeddingsArgs args{.context = device_rows(context).activations() + first,
                                .embedded = device_rows(embedded).floats() + first,
                                .gate = device_rows(gate).activations(),
                                .context_stride = device_rows(context).stride(),
                                .embedded_stride = device_rows(embedded).stride(),
                                .gate_stride = device_rows(gate).stride(),
                                .width = gate.width,
                                .tokens = gate.count,
                                .norm = norm_args(norm, gate.width),
                                .factor = factor,
                                .curve = gate_curve({Activation::kGelu})};
  gpu_.launch(gate_embeddings_kernel(), {ceil_div(gate.count, kGateEmbeddingsWarps), 1, 32 * kGateEmbeddingsWarps},
              args, {"gate embeddings", 10.0 * gate.count * gate.width});
}

}  // namespace lockstep::cuda
