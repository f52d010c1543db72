#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/fixtures.h"

namespace lockstep {

std::shared_ptr<const Grammar> compile(const GrammarSpec& spec, const ReplyFormat& format = {});
std::shared_ptr<const Grammar> of_schema(const std::string& schema);
// What the check of a whole answer finds wrong with `text`.
std::string fault_of(const GrammarSpec& spec, std::string_view text);

// What the worst possible model would write. Throws if the masks lead it to a place where no token is allowed.
std::vector<TokenId> random_reply(const Grammar& grammar, unsigned seed);
std::string text_of(const std::vector<TokenId>& tokens);

struct Language {
  std::string source;
  std::vector<std::string> members;
  std::vector<std::string> others;
};

// Expects the masks and the check of a whole answer to agree with each language's lists, and every random reply to end
// and to pass that check.
void expect_languages(GrammarSpec::Kind kind, const std::vector<Language>& languages);

}  // namespace lockstep
