#pragma once

#include <memory>
#include <string>

#include "formats/tensor.h"
#include "model/model.h"
#include "model/weights/weights.h"

namespace lockstep {

// Tensors under the names that a Hugging Face folder gives them. Only those that are asked for need be there.
class NamedTensors : public WeightSource {
 public:
  // The tensor that holds the values, perhaps beside those of other experts. Null if there is none. Reads no data.
  virtual const Tensor* find(const TensorSpec& spec, int expert) const = 0;
  // The same for a spec's `expert_scales`.
  virtual const Tensor* find_expert_scales(const TensorSpec& spec) const = 0;
  // The factor that those give an expert's matrix, or 1. matrix() includes it.
  virtual float expert_scale(const TensorSpec& spec, int expert) = 0;
  // Fails on a tensor that was never read, unless it cannot change a reply.
  virtual void refuse_leftovers(const Model& model) = 0;
};

// `source` starts the messages of errors.
std::unique_ptr<NamedTensors> read_named_tensors(TensorTable tensors, std::string source);

}  // namespace lockstep
