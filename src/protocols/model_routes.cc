// The routes that describe the model, its adapters and its tokenizer.
#include "base/strings.h"
#include "generate/adapters.h"
#include "protocols/chat_fields.h"
#include "protocols/json_writer.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

// Has the fields of OpenAI's model object and of Anthropic's, whose clients ask at the same path.
void write_model(JsonWriter& json, const ServedModel& model, const std::string& name,
                 const std::shared_ptr<const Adapter>& adapter = nullptr) {
  json.object().field("id", name).field("object", "model").field("created", 0).field("owned_by", "lockstep");
  json.field("type", "model").field("display_name", name).field("created_at", "1970-01-01T00:00:00Z");
  json.field("max_model_len", model.engine.context()).field("max_input_tokens", model.engine.context());
  json.array("input_modalities").value("text");
  if (model.images.obstacle.empty()) json.value("image");
  json.end().field("lifecycle", "active").text_or_null("parent", adapter ? model.name : "");
  json.field("system_fingerprint", fingerprint_with(model.fingerprint(), adapter)).end();
}

// llama.cpp calls the text `content`, and adds no special tokens unless it is asked to.
std::vector<TokenId> encode_text(const Field& body, const Tokenizer& tokenizer) {
  const Field add_special = Field::one_of_aliases({body["add_special_tokens"], body["add_special"]});
  return tokenizer.encode(Field::one_of_aliases({body["prompt"], body["content"]}).string(),
                          {.add_special = add_special.boolean_or(!body["content"]),
                           .parse_special = body["parse_special"].boolean_or(true)});
}

}  // namespace

ApiAnswer list_models(const ApiCall& call) {
  JsonWriter json;
  write_model(json.object().field("object", "list").array("data"), call.model, call.model.name);
  const std::vector<NamedAdapter> adapters = loaded_adapters(call.model);
  for (const NamedAdapter& one : adapters) write_model(json, call.model, one.name, one.adapter);
  json.end().field("has_more", false).field("first_id", call.model.name);
  return json.field("last_id", adapters.empty() ? call.model.name : adapters.back().name).finish();
}

ApiAnswer describe_model(const ApiCall& call) {
  constexpr std::string_view kPrefix = "/v1/models/";
  const std::string name = percent_decode(std::string_view(call.metadata.path).substr(kPrefix.size()));
  const std::shared_ptr<const Adapter> adapter = choose_adapter(call.model, name);
  JsonWriter json;
  write_model(json, call.model, adapter ? name : call.model.name, adapter);
  return json.finish();
}

ApiAnswer describe_tokenizer(const ApiCall& call) {
  const Tokenizer& tokenizer = call.model.tokenizer;
  const TokenizerInfo& info = tokenizer.info();
  JsonWriter json;
  const auto write_token = [&](std::string_view name, std::optional<TokenId> token) {
    json.text_or_null(name, token ? tokenizer.token_bytes(*token) : "");
  };
  json.object();
  write_token("bos_token", info.bos);
  write_token("eos_token", info.eos);
  write_token("pad_token", info.pad);
  write_token("unk_token", info.unknown);
  json.text_or_null("chat_template", info.chat_template).field("vocab_size", tokenizer.size());
  return json.field("max_model_len", call.model.engine.context()).finish();
}

ApiAnswer tokenize_text(const ApiCall& call) {
  const Field& body = call.body;
  if (body["messages"] && body["prompt"]) body["prompt"].refuse("cannot be combined with messages");
  refuse_unsupported(body, body["messages"] ? RequestKind::kChatTokens : RequestKind::kTextTokens);
  read_adapter(call);
  GenerationRequest request;
  const std::vector<TokenId> tokens = body["messages"]
                                          ? render_chat(call.model, read_chat_completion(call, request)).tokens
                                          : encode_text(body, call.model.tokenizer);
  JsonWriter json;
  json.object().list("tokens", tokens).field("count", tokens.size());
  return json.field("max_model_len", call.model.engine.context()).finish();
}

ApiAnswer detokenize_ids(const ApiCall& call) {
  // A token may stand for a hundred bytes and more.
  constexpr size_t kMaxTokens = size_t{2} << 20;
  read_adapter(call);
  const std::vector<TokenId> tokens = call.body["tokens"].token_ids(call.model.engine.vocabulary());
  if (tokens.size() > kMaxTokens) call.body["tokens"].refuse("has more than {} items", kMaxTokens);
  const bool skip_special = call.body["skip_special_tokens"].boolean_or(false);
  return JsonWriter().object().field("prompt", call.model.tokenizer.decode(tokens, skip_special)).finish();
}

}  // namespace lockstep
