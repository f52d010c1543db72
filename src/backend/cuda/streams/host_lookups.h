#pragma once

#include <map>
#include <tuple>

#include "backend/cuda/runtime/gpu.h"
#include "backend/resources.h"

namespace lockstep::cuda {

// A layer's part of a slot, and the workspace for the convolution's inputs.
int64_t layer_bytes(const NgramShape& shape);
inline int64_t workspace_bytes(const NgramShape& shape, int step_rows) {
  return int64_t{2} * step_rows * kStreams * shape.width;
}
// Fails on a shape that no kernel runs.
void check_shape(const NgramShape& shape);

// Reads rows of a table on the host in the middle of a step, since only the GPU knows the tokens that it has just
// drawn. A kernel writes the request, a host callback answers it, and the next kernel fetches the answer.
class HostLookups {
 public:
  explicit HostLookups(Gpu& gpu) : gpu_(gpu) {}

  // Makes room for answers that fill `out`. A step does so the first time that it runs, before it is recorded.
  void reserve(const NgramShape& shape, const Rows& out);
  int32_t* request() const { return request_.as<int32_t>(); }
  const Bf16* answer() const { return answer_.as<Bf16>(); }
  // In stream order. The shape and the table must last as long as any graph that records this.
  void enqueue(const NgramShape& shape, const HostTable& table, int width);

 private:
  struct Lookup {
    const HostLookups* owner;
    const NgramShape* shape;
    const HostTable* table;
    int width;

    void run() const;
  };

  Gpu& gpu_;
  Buffer request_;
  Buffer answer_;
  std::map<std::tuple<const NgramShape*, const HostTable*, int>, Lookup> lookups_;
};

}  // namespace lockstep::cuda
