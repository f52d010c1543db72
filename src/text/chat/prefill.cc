#include "text/chat/prefill.h"

#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/adaptation.h"

namespace lockstep {

Prefill::Prefill(const TemplateTraits& traits, Message& message)
    : traits_(traits), is_empty_(message.content.size() == 0 && message.reasoning.empty()) {
  if (message.role != "assistant") fail<UsageError>("only an assistant message can be continued");
  const std::string& open = traits.reasoning_open;
  const std::string_view content = trim(message.content.str());
  if (!open.empty() && content.starts_with(open)) {
    in_thought_ = content.find(traits.reasoning_close) == std::string_view::npos;
    const size_t after_open = message.content.str().find(open) + open.size();
    kept_.append(message.reasoning.empty() ? open : traits.thought_start);
    kept_.append(message.reasoning, true);
    kept_.append(with_own_marker(message.content.slice(after_open, message.content.size()), traits.reasoning_close));
  } else if (!open.empty() && content.empty() && !message.reasoning.empty() && message.calls.empty()) {
    in_thought_ = true;
    kept_.append(traits.thought_start);
    kept_.append(message.reasoning, true);
  }
  if (kept_.size() > 0) message = {.role = "assistant", .name = message.name};
  leave_open(message);
}

void Prefill::complete(MarkedText& prompt) const {
  if (kept_.size() == 0) return;
  const size_t end = prompt.find_marker_before(prompt.size(), traits_.reasoning_close).value_or(prompt.size());
  prompt.truncate(prompt.find_marker_before(end, traits_.reasoning_open).value_or(end));
  prompt.append(kept_);
}

void Prefill::describe(ReplyFormat& format) const {
  format.drops_leading_space &= is_empty_;
  if (!in_thought_) return;
  format.reasoning_open = traits_.reasoning_open;
  format.reasoning_close = traits_.reasoning_close;
  format.starts_in_reasoning = true;
  format.continues_reasoning = trim(kept_.str()) != traits_.reasoning_open;
}

}  // namespace lockstep
