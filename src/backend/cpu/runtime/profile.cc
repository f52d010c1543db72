#include "backend/cpu/runtime/profile.h"

#include <algorithm>

#include "backend/cpu/mla/indexer.h"
#include "backend/cpu/runtime/cache.h"

namespace lockstep::cpu {

void Profile::add(const OperationTime& call, double seconds) {
  auto total = std::ranges::find(totals_, call.name, &OperationTime::name);
  if (total == totals_.end()) total = totals_.insert(total, {call.name});
  ++total->calls;
  total->seconds += seconds;
  total->bytes += call.bytes;
  total->flops += call.flops;
}

OperationTime row_cost(const char* name, const FloatRows& rows) {
  return {.name = name, .bytes = static_cast<double>(rows.count * rows.width * sizeof(float))};
}

OperationTime gemm_cost(const char* name, std::span<const Gemm> gemms) {
  OperationTime cost;
  int64_t rows = 0;
  for (const Gemm& gemm : gemms) {
    for (const PackedMatrix* matrix : {gemm.matrix, gemm.up}) {
      if (matrix == nullptr) continue;
      rows += matrix->rows();
      cost.bytes += static_cast<double>(matrix->bytes());
      cost.flops += static_cast<double>(2 * gemm.out.count * matrix->rows() * matrix->cols());
    }
  }
  const PackedMatrix& first = *gemms.front().matrix;
  cost.name = fmt::format("{} {} {}x{}", name, dtype_name(first.format().type), rows, first.cols());
  return cost;
}

OperationTime attention_cost(const Step& step, const AttentionShape& shape, KvType type) {
  const double token_bytes = static_cast<double>(kv_page_bytes(shape, type)) / kPageTokens;
  OperationTime cost{.name = shape.window > 0 ? "attend window" : "attend"};
  for (const StepSequence& sequence : step.sequences) {
    const int past = shape.window > 0 ? std::min(sequence.position, shape.window - 1) : sequence.position;
    const double mean_keys = past + (sequence.rows + 1) / 2.0;
    cost.bytes += token_bytes * (past + sequence.rows);
    cost.flops += 4 * (shape.window > 0 ? std::min<double>(mean_keys, shape.window) : mean_keys) * sequence.rows *
                  shape.output_width();
  }
  return cost;
}

OperationTime latent_cost(const Step& step, const LatentShape& shape) {
  const IndexerShape& indexer = shape.indexer;
  OperationTime cost{.name = "attend_latent"};
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    double keys = 0;
    double pools = 0;
    for (int position = sequence.position; position < end; ++position) {
      keys += static_cast<double>(tokens_read(indexer, position));
      if (position >= first_choosing(indexer)) pools += static_cast<double>(complete_pools(indexer, position));
    }
    cost.bytes += std::min<double>(keys, end) * sizeof(int16_t) * (shape.latent_size + shape.shared_size) +
                  pools / sequence.rows * sizeof(float) * indexer.head_size;
    cost.flops +=
        2 * (keys * shape.heads * (2 * shape.latent_size + shape.shared_size) + pools * indexer.query_width());
  }
  return cost;
}

OperationTime indexed_cost(const Step& step, const IndexedShape& shape) {
  double keys = 0;
  for (const StepSequence& sequence : step.sequences) {
    for (int row = 0; row < sequence.rows; ++row)
      keys += static_cast<double>(tokens_read(shape.indexer, sequence.position + row));
  }
  const AttentionShape& attention = shape.attention;
  return {.name = "attend_indexed",
          .bytes = 4 * keys * attention.kv_heads * attention.head_size,
          .flops = 4 * keys * attention.output_width()};
}

OperationTime delta_cost(const Step& step, const DeltaShape& shape) {
  const double entries = static_cast<double>(shape.output_width()) * shape.head_size;
  return {.name = "delta_rule",
          .bytes = 2 * sizeof(float) * entries * static_cast<double>(step.sequences.size()),
          .flops = 7 * entries * static_cast<double>(step.tokens.size())};
}

}  // namespace lockstep::cpu
