#pragma once

#include <string>
#include <string_view>

#include "model/model.h"

namespace lockstep {

// "KIND, mostly TYPE"
std::string describe_format(std::string_view kind, const ModelWeights& weights);

Model open_folder_model(const std::string& path);
Model open_gguf_model(const std::string& path);

}  // namespace lockstep
