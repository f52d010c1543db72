// Models as GGUF files, in both directions.
#pragma once

#include <functional>
#include <string>

#include "formats/gguf_metadata.h"
#include "formats/recipes.h"
#include "model/model.h"

namespace lockstep {

// A model without its name and weights, from its header alone. Each key outside `tokenizer.*` is obeyed, known to be
// harmless, or refused by name.
Model describe_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& path);
// `draft_path` may name a file with an MTP head, for a model that has none. One that does not fit is only warned of.
Model open_gguf_model(const std::string& path, const std::string& draft_path = "");

// What llama.cpp needs to know about the model, apart from its vocabulary, generation defaults and file type.
GgufMetadata gguf_settings(const Model& model);
// Routers stay F32, and a row that is not whole blocks of the wanted type falls back as it does in llama.cpp.
DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec);

using MatrixTypes = std::function<DType(const TensorSpec&)>;

// Writes the model's tensors under `metadata`, a band of rows at a time, and the file appears only when it is whole.
// A matrix that already has the wanted type keeps its values. 0 threads means one per core.
void write_gguf_model(const Model& model, const GgufMetadata& metadata, const MatrixTypes& type_of,
                      const std::string& path, int threads = 0);

}  // namespace lockstep
