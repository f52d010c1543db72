#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "generate/adapters.h"
#include "generate/generation.h"
#include "generate/transcript.h"
#include "protocols/api_call.h"
#include "protocols/api_error.h"
#include "protocols/json_writer.h"

namespace lockstep {

// Puts a transcript into one API's words: either whole, or as server-sent events while it grows.
class ReplyWriter {
 public:
  ReplyWriter(const ApiCall& call, const PreparedRequest& request)
      : metadata_(call.metadata),
        model_(call.model),
        adapter_(request.prompts.front().adapter),
        name_(adapter_ ? call.body["model"].string() : model_.name),
        seed_(request.seed()),
        lists_weights_(call.body["return_weight_versions"].boolean_or(call.model.weights_folder.has_value())) {}
  virtual ~ReplyWriter() = default;

  // Which ids and logprobs it needs the transcript to hold.
  virtual KeptTokens kept_tokens(bool /*stream*/) const { return KeptTokens::kNone; }

  virtual std::string whole(const Transcript& transcript) = 0;

  virtual std::string keep_alive() const { return ": keep-alive\n\n"; }
  virtual std::string begin() { return {}; }
  virtual std::string advance(const Transcript& transcript, const Progress& progress) = 0;
  virtual std::string end(const Transcript& transcript) = 0;
  virtual std::string fail(const Transcript& transcript, const ApiError& error) = 0;

 protected:
  const RequestMetadata& metadata() const { return metadata_; }
  const Tokenizer& tokenizer() const { return model_.tokenizer; }

  // Writes what it takes to repeat the reply: the model, its fingerprint and the seed. The weights that serve by now
  // may be newer than those that wrote it.
  void write_origin(JsonWriter& json, const WeightsVersion* weights) const {
    write_model(json, weights);
    json.field("seed", seed_);
  }
  void write_model(JsonWriter& json, const WeightsVersion* weights) const {
    if (weights == nullptr) weights = &model_.engine.weights();
    json.field("model", name_).field("system_fingerprint", fingerprint_with(weights->fingerprint, adapter_));
  }

  void write_weight_versions(JsonWriter& json, const ChoiceRecord& record) const {
    if (!lists_weights_ || record.ending == Ending::kNone) return;
    json.array("weight_versions");
    for (const WeightsSpan& span : record.weight_versions) {
      json.object().field("version", span.weights->name).field("start", span.start).field("end", span.end);
      json.field("system_fingerprint", fingerprint_with(span.weights->fingerprint, adapter_)).end();
    }
    json.end();
  }

  std::string call_id(std::string_view prefix, int choice, const ReplyPart& call) const {
    return fmt::format("{}_{}_{}_{}", prefix, metadata_.id, choice, call.call_index);
  }

 private:
  RequestMetadata metadata_;
  const ServedModel& model_;
  std::shared_ptr<const Adapter> adapter_;
  std::string name_;
  uint64_t seed_;
  bool lists_weights_;
};

inline std::string server_event(const std::string& data) { return "data: " + data + "\n\n"; }

inline std::string server_event(std::string_view name, const std::string& data) {
  return fmt::format("event: {}\ndata: {}\n\n", name, data);
}

// A run of server-sent events, each an object whose `type` repeats the event's name.
class TypedEvents {
 public:
  // The caller writes the other fields. The next call closes whatever is open.
  JsonWriter& add(std::string_view type) {
    close();
    type_ = type;
    return json_.object().field("type", type);
  }

  std::string take() {
    close();
    return std::exchange(text_, {});
  }

 private:
  void close() {
    if (!type_.empty()) text_ += server_event(std::exchange(type_, {}), json_.finish());
  }

  std::string text_;
  std::string type_;
  JsonWriter json_;
};

}  // namespace lockstep
