// The default of --activations, which follows the checkpoint.
#pragma once

#include "backend/devices.h"
#include "model/model.h"

namespace lockstep {

// In place of BackendOptions::activation_bits, until the model is known.
inline constexpr int kActivationsOfCheckpoint = 0;

// Whether the model has FP8 matrices, and its quantisation settings give all of those 8-bit inputs. A twin's do.
bool is_quantized_for_fp8_inputs(const Model& model);

// Replaces kActivationsOfCheckpoint: by 8 for such a model on a GPU with FP8 tensor cores, and otherwise by 16.
BackendOptions with_activations_for(const Model& model, BackendOptions options);

}  // namespace lockstep
