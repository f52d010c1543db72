#pragma once

#include <filesystem>

#include "base/field.h"
#include "model/model.h"

namespace lockstep {

class GgufKeyReader;
class GgufKeyWriter;

// From the "architectures" of a config.json, and for a classifier its labels. Refuses a head that we lack.
void read_head(const Field& config, Model& model);

// A folder with sentence-transformers' modules.json, and the files that it leads to.
void read_sentence_transformers(const std::filesystem::path& folder, Model& model);

// GGUF holds a normalised embedding of the last token, and none of the other settings.
void read_gguf_pooling(GgufKeyReader& header, Model& model);
void write_gguf_pooling(const Pooling& pooling, GgufKeyWriter& header);

// The embedding takes the place of the LM head, which no request then reaches.
void drop_lm_head(Pooling::Head head, Model& model);

}  // namespace lockstep
