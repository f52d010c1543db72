#pragma once

#include <string>
#include <string_view>

#include "protocols/reply_writer.h"

namespace lockstep {

// The envelope that completions, chat completions and token completions share.
class ChoicesWriter : public ReplyWriter {
 public:
  struct Names {
    std::string_view id_prefix;
    std::string_view whole_object;
    std::string_view chunk_object;
  };

  ChoicesWriter(const ApiCall& call, const PreparedRequest& request, const Names& names, bool logprobs);

  KeptTokens kept_tokens(bool stream) const final;
  std::string whole(const Transcript& transcript) final;
  std::string advance(const Transcript& transcript, const Progress& progress) final;
  std::string end(const Transcript& transcript) final;
  std::string fail(const Transcript& transcript, const ApiError& error) final;

 protected:
  // These add the route's own fields to an open choice. `progress` is null when the choice is written whole.
  virtual void write_choice(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress) = 0;
  virtual void write_envelope(JsonWriter& /*json*/) const {}
  // Whether what concerns a prompt stands in each of its choices, or once in the envelope.
  virtual bool lists_prompt_ids_per_choice() const = 0;
  virtual bool lists_token_ids() const { return token_ids_; }

  bool writes_logprobs() const { return logprobs_; }
  // A token as logprobs name it: its id if asked for, else its text, or its bytes if they are no whole characters.
  std::string token_label(TokenId token) const;
  // As chat completions list them.
  void write_chat_logprobs(JsonWriter& json, const ChoiceRecord& record) const;

 private:
  JsonWriter& open_token(JsonWriter& json, TokenLogprob token) const;
  void write_prompt(JsonWriter& json, const PromptRecord& prompt) const;
  JsonWriter open_envelope(std::string_view object, const Transcript& transcript) const;
  void write_entry(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress);

  Names names_;
  bool logprobs_;
  bool include_usage_;
  bool running_usage_;
  bool token_ids_;
  bool labels_by_id_;
  bool prompt_logprobs_;
  const RoutingShape* routing_;  // null unless routed experts are returned
};

// Calls `visit(entry, rank)` in vLLM's order: the token itself, and then the others among the top ones.
template <class Visit>
void for_each_ranked(const OutputToken& token, Visit visit) {
  visit(TokenLogprob{token.id, token.logprob}, token.rank);
  for (int index = 0; index < std::ssize(token.top); ++index) {
    if (token.top[index].token != token.id) visit(token.top[index], index + 1);
  }
}

// The number of choices per prompt.
int read_choice_count(const Field& body);

// What vLLM adds to these routes: `prompt_logprobs`, and which of the routed experts to return.
void read_prompt_outputs(const ApiCall& call, const Field& body, GenerationRequest& request);

// Refuses prompts whose tokens and logprobs, listed `copies` times, would make too large a response.
void check_listed_prompts(const Field& field, const PreparedRequest& request, int copies);

}  // namespace lockstep
