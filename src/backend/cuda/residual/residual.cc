// The operations that fill the residual or normalise it.
#include "backend/common/validation.h"
#include "backend/cuda/operations.h"

namespace lockstep::cuda {

void check_hidden_size(int hidden) {
  if (hidden % kTileCols != 0) {
    fail("the CUDA back end needs a hidden size that is a multiple of {}, not {}", kTileCols, hidden);
  }
}

void CudaOperations::embed(const Matrix& table, Rows& residual) {
  const DeviceMatrix& matrix = device_matrix(table);
  if (matrix.submatrices.size() != 1 || matrix.gated || matrix.submatrices[0].reorders_inputs) {
    fail("an embedding table must be one plain matrix");
  }
  runner_.require([this, vocabulary = matrix.outputs] {
    const int limit = runner_.descriptor().token_limit;
    if (limit > vocabulary) fail("token {} is outside a vocabulary of {}", limit - 1, vocabulary);
  });
  const Section tokens = runner_.descriptor().tokens;
  const PackedSubmatrix& sub = matrix.submatrices[0];
  const EmbedArgs args{.weight_tiles = sub.weight_tiles,
                       .row_terms = sub.row_terms,
                       .k_tiles = sub.shape.k_tiles,
                       .tokens = runner_.on_device<TokenId>(tokens),
                       .drawn = runner_.drawn(),
                       .residual = device_rows(residual).floats()};
  runner_.will_write(residual, tokens.count, matrix.inputs);
  const Packing packing = sub.shape.packing;
  const Grid grid{tokens.count, 1, 1024};
  if (!is_native(packing)) return gpu_.launch(embed_kernel(packing), grid, args, {"embed"});
  gpu_.launch(native_embed_kernel(), grid, NativeEmbedArgs{args, packing, sub.block_scales, sub.inputs}, {"embed"});
}

void CudaOperations::place_embeddings(Rows& residual) {
  runner_.require([this, &residual] { validate_embeddings(runner_.step(), residual); });
  const Section rows = runner_.descriptor().embedded_rows;
  if (rows.count == 0) return;
  check_hidden_size(residual.width);
  const PlaceArgs args{.rows = runner_.on_device<int32_t>(rows),
                       .embeddings = runner_.embeddings(),
                       .stride = runner_.step().embedding_parts * residual.width,
                       .residual = device_rows(residual).floats(),
                       .width = residual.width};
  gpu_.launch(place_embeddings_kernel(), {rows.count}, args, {"place embeddings", 8.0 * rows.count * residual.width});
}

void CudaOperations::join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source,
                                      const Norm& source_norm, const Norm& hidden_norm, Rows& out) {
  const int width = embedded.width;
  const Section rows = runner_.descriptor().source_rows;
  check_hidden_size(width);
  if (rows.count != embedded.count) fail("a draft step needs one source row for each token");
  if (source.width != width) fail("a draft head cannot join rows of {} and {} values", width, source.width);
  runner_.require([this, &source] {
    const int limit = runner_.descriptor().source_row_limit;
    if (limit > source.capacity) fail("a step names row {} of {}", limit - 1, source.capacity);
  });
  const JoinArgs args{.embedded = device_rows(embedded).floats(),
                      .source = device_rows(source).floats(),
                      .source_rows = runner_.on_device<int32_t>(rows),
                      .width = width,
                      .embedding_norm = norm_args(embedding_norm, width),
                      .source_norm = norm_args(source_norm, width),
                      .hidden_norm = norm_args(hidden_norm, width),
                      .out = device_rows(out).activations()};
  runner_.will_write(out, embedded.count, 2 * width);
  gpu_.launch(join_kernel(), {embedded.count, 1, kRowNormThreads}, args, {"join"});
}

void CudaOperations::normalize(const Rows& residual, const Norm& norm, Rows& normalized) {
  launch_normalize(prepare_normalize(residual, norm, normalized), residual.count);
}

void CudaOperations::keep_hidden(const Rows& residual, const Norm& norm) {
  runner_.require([this, &residual] { validate_hidden_rows(runner_.step(), residual); });
  const Section rows = runner_.descriptor().hidden_rows;
  if (rows.count == 0) return;
  check_hidden_size(residual.width);
  const HiddenArgs args{.rows = runner_.on_device<int32_t>(rows),
                        .residual = device_rows(residual).floats(),
                        .width = residual.width,
                        .norm = norm.weight != nullptr ? norm_args(norm, residual.width) : NormArgs{},
                        .out = runner_.kept_hidden(int64_t{rows.count} * residual.width)};
  gpu_.launch(keep_hidden_kernel(), {rows.count, 1, kRowNormThreads}, args,
              {"keep hidden", 8.0 * rows.count * residual.width});
}

NormalizeArgs CudaOperations::prepare_normalize(const Rows& residual, const Norm& norm, Rows& normalized) {
  check_hidden_size(residual.width);
  const NormalizeArgs args{.residual = device_rows(residual).floats(),
                           .width = residual.width,
                           .weight = values_of(norm.weight, residual.width),
                           .epsilon = norm.epsilon,
                           .normalized = device_rows(normalized).normalized(),
                           .scales = device_rows(normalized).ready_scales()};
  runner_.will_write(normalized, residual.count, residual.width, {.ready = args.scales});
  return args;
}

float* CudaOperations::defer_scales(Rows& normalized, const Norm& norm) {
  float* sums = device_rows(normalized).square_sums();
  runner_.will_write(normalized, normalized.count, normalized.width,
                     {nullptr, sums, normalized.width / kNormGroup, norm.epsilon});
  return sums;
}

void CudaOperations::launch_normalize(const NormalizeArgs& args, int tokens) { gemms_.normalize(args, tokens); }

}  // namespace lockstep::cuda
