// Checking new weights against those that a back end holds. Nothing here changes what it serves.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "backend/device_tensors.h"
#include "formats/tensor.h"
#include "model/model.h"
#include "model/weights/weight_scan.h"

namespace lockstep {

// Weights that fit the loaded model and are all numbers.
struct WeightUpdate {
  std::shared_ptr<const void> memory;           // that `weights` points into, unless it is the caller's
  std::shared_ptr<const ModelWeights> weights;  // every tensor; the matrices that stay as they are are kKept
  MatrixHashes hashes;                          // of the other matrices
  std::set<int> layers;                         // in which anything is new, kNoLayer included
  std::map<int, Tensor> tower;                  // new tensors of the vision tower, by their places in it
};

// A trainer's tensor, under its name in a Hugging Face folder.
struct GivenTensor : Tensor {
  std::optional<int> gpu;  // on which `data` lies; unset is the host
};

// The same tensors with all matrices kKept, which need none of their memory.
std::shared_ptr<const ModelWeights> without_matrices(const ModelWeights& weights);

// In these two, `held` is the loaded model with the result of without_matrices(). They throw UsageError.

// All weights of a model with the same settings and formats. An MTP head that it lacks stays as it is.
WeightUpdate update_from_model(const Model& held, const Model& given, int threads);

// Any of the tensors. Floats are rounded to the types that the model was loaded in. `device` is null without a GPU.
// Those of a model that `is_split` all pass through the host.
WeightUpdate update_from_tensors(const Model& held, std::span<const GivenTensor> tensors, DeviceTensors* device,
                                 bool is_split, int threads);

}  // namespace lockstep
