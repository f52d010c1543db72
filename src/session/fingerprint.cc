#include "session/fingerprint.h"

#include "base/hasher.h"
#include "session/session.h"

namespace lockstep {
namespace {

// A release may correct how a prompt is rendered or a reply is read, and leave the arithmetic alone.
template <class... Parts>
std::string spell(const Parts&... parts) {
  return fmt::format("ls-{:016x}", Hasher().add(LOCKSTEP_VERSION, parts...).value());
}

}  // namespace

std::string fingerprint(uint64_t model_hash, const Tokenizer& tokenizer, std::string_view chat_template,
                        bool processed_logprobs) {
  if (processed_logprobs) return spell(model_hash, tokenizer.hash(), chat_template, "processed_logprobs");
  return spell(model_hash, tokenizer.hash(), chat_template);
}

std::string fingerprint(uint64_t model_hash, const Model& model) {
  try {
    return fingerprint(model_hash, load_tokenizer(model), {});
  } catch (const Error&) {
    return spell(model_hash);
  }
}

std::string fingerprint(const std::string& base, const Adapter& adapter) { return spell(base, adapter.hash); }

}  // namespace lockstep
