#pragma once

#include <functional>
#include <string>

#include "formats/dtype.h"
#include "formats/gguf_metadata.h"
#include "model/model.h"

namespace lockstep {

using MatrixTypes = std::function<DType(const TensorSpec&)>;

// Writes the model's tensors under `metadata`, a band of rows at a time, and the file appears only when it is whole.
// A matrix that already has the wanted type keeps its values. 0 threads means one per core.
void write_gguf_model(const Model& model, const GgufMetadata& metadata, const MatrixTypes& type_of,
                      const std::string& path, int threads = 0);

}  // namespace lockstep
