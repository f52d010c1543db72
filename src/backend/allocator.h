#pragma once

#include <memory>
#include <span>

#include "backend/resources.h"

namespace lockstep {

// Puts weights, rows and the cache into a back end's memory.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // A back end may compute straight from the memory that a source views, so that memory must stay until the resource
  // is destroyed or refilled. Spans of floats are copied.
  virtual std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) = 0;
  virtual std::unique_ptr<Experts> make_experts(const ExpertsSource& source) = 0;
  // `values` is [groups, outputs, inputs]. A fast back end may round them to BF16.
  virtual std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) = 0;
  virtual std::unique_ptr<Vector> make_vector(std::span<const float> values) = 0;
  virtual std::unique_ptr<Adapters> make_adapters(const AdapterShape& shape) = 0;
  virtual std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) = 0;
  // For a vision tower. No token mixer or MoE layer will see so many rows, so the workspace does not grow for them.
  virtual std::unique_ptr<Rows> make_patch_rows(RowsKind kind, int capacity, int width) {
    return make_rows(kind, capacity, width);
  }
  virtual std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) = 0;

  // Replaces values, scales and biases. Memory does not move, recorded steps stay valid, and later results have the
  // bits that a fresh make_* would give. Fails, and changes nothing, if a shape, a type or the gating differs, or if a
  // step is outstanding. The source's memory is not needed afterwards, except that device memory is read in stream
  // order. A part that is not plain floats is kept only with all other parts of its matrix, and their biases.
  virtual void refill(Matrix& matrix, const MatrixSource& source) = 0;
  virtual void refill(Experts& experts, const ExpertsSource& source) = 0;
  virtual void refill(GroupedMatrix& matrix, std::span<const float> values) = 0;
  virtual void refill(Vector& vector, std::span<const float> values) = 0;
  // Replaces all that one slot holds by a copy of the updates, one for each part. A fast back end may round them to
  // BF16. The same rules hold, but the ranks may change.
  virtual void refill(Adapters& adapters, int slot, std::span<const LowRankUpdate> updates) = 0;
};

}  // namespace lockstep
