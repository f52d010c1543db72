#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/model.h"

namespace lockstep {

// Drops repeats and ids outside the vocabulary.
void add_stop_tokens(const std::vector<int>& tokens, Model& model);
// "KIND, mostly TYPE"
std::string describe_format(std::string_view kind, const ModelWeights& weights);

Model open_folder_model(const std::string& path);
Model open_gguf_model(const std::string& path);

}  // namespace lockstep
