#pragma once

#include <string>
#include <string_view>

#include "protocols/reply_writer.h"

namespace lockstep {

// The envelope that completions and chat completions share.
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
  virtual bool lists_prompt_ids_per_choice() const = 0;

  bool writes_logprobs() const { return logprobs_; }
  // A token as logprobs name it: its id if asked for, else its text, or its bytes if they are no whole characters.
  std::string token_label(TokenId token) const;

 private:
  JsonWriter open_envelope(std::string_view object) const;
  void write_entry(JsonWriter& json, const Transcript& transcript, int choice, const Progress* progress);

  Names names_;
  bool logprobs_;
  bool include_usage_;
  bool running_usage_;
  bool token_ids_;
  bool labels_by_id_;
};

// The number of choices per prompt.
int read_choice_count(const Field& body);

}  // namespace lockstep
