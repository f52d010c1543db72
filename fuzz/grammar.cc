// The input is a schema if it starts with a brace, an EBNF grammar if it holds "::=", and else a regular expression.

#include "text/grammar.h"

#include <random>
#include <string>
#include <vector>

#include "base/hasher.h"
#include "base/utf8.h"
#include "fuzz.h"

namespace lockstep {

void fuzz(std::string_view input) {
  using Kind = GrammarSpec::Kind;
  constexpr int kMostTokens = 100;
  static const Tokenizer kTokenizer = Tokenizer::of_bytes(288);
  static const GrammarCompiler kCompiler(kTokenizer);
  const bool has_rules = input.find("::=") != std::string_view::npos;
  const GrammarSpec spec{input.starts_with('{') ? Kind::kJsonSchema
                         : has_rules            ? Kind::kEbnf
                                                : Kind::kRegex,
                         repair_utf8(input)};
  const auto constraint = kCompiler.compile(spec, {})->start();
  std::mt19937_64 random(Hasher().add(input).value());
  std::vector<uint32_t> mask(kTokenizer.size() / 32);
  std::string reply;
  for (int count = 0; count < kMostTokens && !constraint->finished(); ++count) {
    constraint->fill_mask(mask);
    std::vector<TokenId> allowed;
    for (TokenId token = 0; token < kTokenizer.size(); ++token) {
      if ((mask[token / 32] >> (token % 32) & 1U) == 0) continue;
      const bool closes = kTokenizer.ends_turn(token) || kTokenizer.token_bytes(token).find_first_of("\"]}") == 0;
      allowed.insert(allowed.end(), closes ? 40 : 1, token);
    }
    require_property(!allowed.empty() || spec.is_json(), "a pattern or a grammar has no dead end");
    if (allowed.empty()) return;
    const TokenId token = allowed[random() % allowed.size()];
    require_property(constraint->accept(token), "a token of the mask is accepted");
    if (!constraint->finished()) reply += kTokenizer.token_bytes(token);
  }
  if (!constraint->finished()) return;
  require_property(is_valid_utf8(reply), "a reply is UTF-8");
  const auto matcher = kCompiler.compile_matcher(spec)();
  matcher->append(reply);
  const std::string fault = matcher->fault();
  require_property(fault.empty() || (spec.is_json() && fault.starts_with("the value")), "a reply is well formed");
}

}  // namespace lockstep
