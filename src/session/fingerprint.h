#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "model/adapters/adapter.h"
#include "model/model.h"
#include "text/tokenizer.h"

namespace lockstep {

// "ls-" and 16 hex digits that cover all that can change a reply: model_hash(), the tokenizer with the model's
// templates, the source of a template that replaces them, the logprobs mode and this release.
std::string fingerprint(uint64_t model_hash, const Tokenizer& tokenizer, std::string_view chat_template,
                        bool processed_logprobs = false);

// The same for a command that works on token ids, and so runs a model whose tokenizer cannot be read too.
std::string fingerprint(uint64_t model_hash, const Model& model);

// Of that model with an adapter, whose every value counts and whose name does not.
std::string fingerprint(const std::string& base, const Adapter& adapter);

}  // namespace lockstep
