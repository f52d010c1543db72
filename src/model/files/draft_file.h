// An MTP head in a GGUF file of its own, as llama.cpp's converter writes it with --mtp. That is the whole model's
// header and last block, beside copies of the embedding and the LM head.
#pragma once

#include <string>

#include "formats/gguf.h"

namespace lockstep {

bool has_draft_head(const GgufFile& model);
// Why `draft` holds no MTP head for `model`; empty if it does. It reads no tensor's data.
std::string draft_file_obstacle(const GgufFile& model, const GgufFile& draft);
// Makes `model` the file that would have held both. `draft` must outlive it.
void join_draft_file(GgufFile& model, const GgufFile& draft, const std::string& draft_path);

}  // namespace lockstep
