#pragma once

#include <cstdint>

#include "base/field.h"

namespace lockstep {

enum class RequestKind : uint8_t { kCompletion, kChat, kResponse, kMessage, kChatTokens, kMessageTokens, kTextTokens };

// Refuses a body that turns on what OpenAI, Anthropic, vLLM, SGLang or llama.cpp would act on and this kind of request
// does not: ignoring it would give a result that was not asked for.
void refuse_unsupported(const Field& body, RequestKind kind);

}  // namespace lockstep
