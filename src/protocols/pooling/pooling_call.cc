#include "protocols/pooling/pooling_call.h"

#include <limits>
#include <memory>
#include <utility>

#include "protocols/chat_fields.h"

namespace lockstep {
namespace {

constexpr size_t kMaxInputs = 2048;
constexpr int kLargest = std::numeric_limits<int>::max();

void read_input(const ApiCall& call, PoolingRequest& request) {
  const Field& body = call.body;
  const Field input = body["input"];
  if (body["messages"]) {
    if (input) input.refuse("cannot be combined with messages");
    GenerationRequest holder;
    Chat& chat = request.input.emplace<Chat>(std::move(read_chat_completion(call, holder)));
    chat.add_generation_prompt = body["add_generation_prompt"].boolean_or(false);
    return;
  }
  const bool is_single = input.is_string() || input.starts_with_number();
  if (!is_single && !(input.is_array() && input.is_set())) {
    input.refuse("must be a string, token ids, or a non-empty list of either");
  }
  const bool add_special = body["add_special_tokens"].boolean_or(true);
  auto& prompts = request.input.emplace<std::vector<Prompt>>();
  for (const Field& item : is_single ? std::vector{input} : input.items(kMaxInputs)) {
    prompts.push_back(item.is_string() ? Prompt(TextPrompt{item.string(), add_special})
                                       : item.token_ids(call.model.engine.vocabulary()));
  }
}

void read_documents(const Field& body, PoolingRequest& request) {
  request.query = body["query"].string();
  const Field instruction =
      Field::one_of_aliases({body["instruction"], body["instruct"], body["chat_template_kwargs"]["instruction"]});
  if (instruction) request.instruction = instruction.string();
  request.most_query_tokens = body["max_tokens_per_query"].count_or(0);
  request.most_document_tokens = body["max_tokens_per_doc"].count_or(0);
  const Field documents = body["documents"];
  if (!documents.is_string() && !(documents.is_array() && documents.is_set())) {
    documents.refuse("must be a non-empty list of strings");
  }
  auto& prompts = request.input.emplace<std::vector<Prompt>>();
  for (const Field& item : documents.is_string() ? std::vector{documents} : documents.items(kMaxInputs)) {
    prompts.emplace_back(TextPrompt{(item.is_object() ? item["text"] : item).string()});
  }
}

class PoolingWriter : public ReplyWriter {
 public:
  PoolingWriter(const ApiCall& call, const PreparedRequest& request, PoolingOutput output, std::string_view id_prefix,
                ValuesWriter write_values)
      : ReplyWriter(call, request),
        served_(call.model),
        output_(output),
        id_prefix_(id_prefix),
        write_values_(std::move(write_values)) {}

 private:
  std::string whole(const Transcript& transcript) override {
    JsonWriter json;
    json.object().field("id", fmt::format("{}-{}", id_prefix_, metadata().id)).field("created", metadata().created);
    write_model(json, transcript.weights);
    write_values_(json, pooled_values(served_, output_, transcript));
    const Usage& usage = transcript.usage;
    json.object("usage").field("prompt_tokens", usage.prompt_tokens).field("total_tokens", usage.prompt_tokens);
    return json.object("prompt_tokens_details").field("cached_tokens", usage.cached_tokens).finish();
  }

  // These routes refuse to stream.
  std::string advance(const Transcript& /*transcript*/, const Progress& /*progress*/) override { return {}; }
  std::string end(const Transcript& /*transcript*/) override { return {}; }
  std::string fail(const Transcript& /*transcript*/, const ApiError& /*error*/) override { return {}; }

  const ServedModel& served_;
  PoolingOutput output_;
  std::string id_prefix_;
  ValuesWriter write_values_;
};

}  // namespace

PoolingCall read_pooling_call(const ApiCall& call, PoolingTask task) {
  const Field& body = call.body;
  const RequestKind kind = body["messages"] ? RequestKind::kChatPooling : RequestKind::kTextPooling;
  refuse_unsupported(body, task == PoolingTask::kRerank ? RequestKind::kRerank : kind);
  PoolingRequest request{.output = {.task = task}};
  if (task == PoolingTask::kEmbed) {
    request.output.dimensions = static_cast<int>(body["dimensions"].integer_or(0, 1, call.model.hidden));
  }
  if (const Field activation = Field::one_of_aliases({body["use_activation"], body["activation"], body["normalize"]})) {
    request.output.use_activation = activation.boolean_or(true);
  }
  request.truncate_to = static_cast<int>(body["truncate_prompt_tokens"].integer_or(0, -1, kLargest));
  request.keeps_end = body["truncation_side"] && body["truncation_side"].one_of({"left", "right"}) == "left";
  task == PoolingTask::kRerank ? read_documents(body, request) : read_input(call, request);
  return {pooling_generation(call.model, request, read_settings(call)), request.output};
}

PlannedReply plan_pooling(const ApiCall& call, PoolingTask task, std::string_view id_prefix,
                          ValuesWriter write_values) {
  PoolingCall read = read_pooling_call(call, task);
  const auto make_writer = [output = read.output, id_prefix, write_values = std::move(write_values)](
                               const PlannedReply& plan, const PreparedRequest& prepared) {
    return std::make_unique<PoolingWriter>(plan.call, prepared, output, id_prefix, write_values);
  };
  return {call, std::move(read.request), make_writer, call.body["truncate_prompt_tokens"].is_among("[-1]")};
}

}  // namespace lockstep
