// What the libraries tell about a model, its tokenizer and its chat template.
#include <ctime>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "library/c_interface.h"
#include "library/state.h"
#include "protocols/chat_fields.h"
#include "protocols/json_writer.h"

namespace lockstep {

std::vector<std::string> Llm::vocabulary() const { return state_->session.tokenizer().spellings(); }

RenderedChat Llm::render(std::string_view request) const {
  const Json body = parse_request(request);
  return with_public_errors([&] {
    const ApiCall call{state_->served, Field(body), {.created = std::time(nullptr)}};
    refuse_unsupported(call.body, RequestKind::kChatTokens);
    GenerationRequest unused;
    ChatInput prompt = render_chat(call.model, read_chat_completion(call, unused));
    return RenderedChat{std::move(prompt.text), std::move(prompt.tokens)};
  });
}

std::string Llm::describe() const {
  const ServedModel& model = state_->served;
  const TokenizerInfo& info = model.tokenizer.info();
  JsonWriter json;
  json.object().field("name", model.name).object("generation");
  const auto write_setting = [&](const SamplingOption& option, auto value) { json.field(option.name, value); };
  for_each_sampling_option(write_setting, model.defaults.sampling);
  json.end().field("tokens", model.tokenizer.size()).array("special_ids");
  for (TokenId token = 0; token < model.tokenizer.size(); ++token) {
    if (model.tokenizer.is_special(token)) json.value(token);
  }
  json.end();
  const auto write_id = [&](std::string_view name, std::optional<TokenId> id) {
    id ? json.field(name, *id) : json.null(name);
  };
  write_id("bos_id", info.bos);
  write_id("eos_id", info.eos);
  write_id("pad_id", info.pad);
  write_id("unknown_id", info.unknown);
  return json.text_or_null("chat_template", info.chat_template).finish();
}

std::string Llm::stored_type(const std::string& model) {
  const std::string format =
      with_public_errors([&] { return find_model({.model = model, .tower = {.images = false}}).format; });
  return format.substr(format.rfind(' ') + 1);
}

namespace {

template <class MakeText>
lockstep_status return_text(std::initializer_list<const void*> pointers, char** text, MakeText make) {
  return guarded(pointers, [&] {
    *text = copy_for_c(make());
    return LOCKSTEP_OK;
  });
}

}  // namespace
}  // namespace lockstep

using lockstep::JsonWriter;
using lockstep::return_text;

lockstep_status lockstep_vocabulary(const lockstep_llm* llm, char** json) {
  return return_text({llm, json}, json, [&] {
    JsonWriter list;
    list.array();
    for (const std::string& token : llm->llm.vocabulary()) list.value(token);
    return list.finish();
  });
}

lockstep_status lockstep_render(const lockstep_llm* llm, const char* request, char** json) {
  return return_text({llm, request, json}, json, [&] {
    const lockstep::RenderedChat chat = llm->llm.render(request);
    return JsonWriter().object().field("text", chat.text).list("tokens", chat.tokens).finish();
  });
}

lockstep_status lockstep_describe(const lockstep_llm* llm, char** json) {
  return return_text({llm, json}, json, [&] { return llm->llm.describe(); });
}

lockstep_status lockstep_stored_type(const char* model, char** text) {
  return return_text({model, text}, text, [&] { return lockstep::Llm::stored_type(model); });
}
