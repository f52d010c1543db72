// The settings of Qwen4's n-gram table: from a config, from a folder's own buffers, and in GGUF.
#pragma once

#include <map>

#include "model/families/common.h"
#include "model/sublayers/ngrams.h"

namespace lockstep {

// By the layer that each precedes.
std::map<int, Ngrams> describe_ngrams(const Field& config, const ModelDescription& model);
// transformers derives the hash from the config, but uses the one that the files hold.
void fit_ngrams_to_folder(const FolderIntegers& integers, ModelDescription& model);
void cut_ngram_layers(const Field& whole, int layers, Json& cut);

void read_gguf_ngrams(GgufKeyReader& header);
void write_gguf_ngrams(const ModelDescription& model, GgufKeyWriter& header);

}  // namespace lockstep
