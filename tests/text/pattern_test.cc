// Regular expressions, choices and EBNF grammars.
#include <gmock/gmock.h>

#include "text/grammar_fixtures.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;
using testing::HasSubstr;

void expect_refusals(Kind kind, const std::vector<std::pair<std::string, std::string>>& cases) {
  for (const auto& each : cases) {
    EXPECT_THAT(refusal_of([&] { compile({kind, each.first}); }), HasSubstr(each.second)) << each.first;
  }
}

TEST(Pattern, MatchesAsEcma262Does) {
  expect_languages(
      Kind::kRegex,
      {
          {R"(\d{2,3}-[^\d\s]+?|x{,2}y{)",
           {"12-щ", "123-a🦊", "y{", "xxy{"},
           {"1-a", "12-", "12-\u00A0", "১২-a", "xxxy{"}},
          {R"([\w-.][]?[^][a-]\.\/)", {"-\na./", "._-./"}, {"é\na./"}},
          {R"(.\t\x41\u0449\u{1F98A}\ud83e\udd8a\cJ[\b])", {"é\tAщ🦊🦊\n\b"}, {"\n\tAщ🦊🦊\n\b"}},
          {R"(\p{Lu}\p{Letter}\P{L}\p{Script=Greek})", {"Щé1λ"}, {"щé1λ", "Щé1l"}},
          {R"((?<year>a)(?P<b>b)(?:c|)(?i:dщ)e)", {"abDЩe", "abcdщe"}, {"abdщE"}},
          {R"((?=.*\d)(?!.*00)[a-b01]{2,4})", {"a0", "0a0"}, {"ab", "a00"}},
          {R"(((?!ab)[ab])*)", {"", "bbaa"}, {"bab"}},
          {R"([ab ]{1,3}\bb\B.(?<!b))", {"a ba"}, {"aba", "a bb", "a b "}},
          {R"((?m)a$\n^b|(?=^c)\Ac\z)", {"a\nb", "c"}, {"ab"}},
      });
}

TEST(Pattern, InASchemaIsASearch) {
  expect_languages(Kind::kJsonSchema,
                   {
                       {R"({"type": "string", "pattern": "\\S"})", {R"(" buy milk")"}, {R"(" \n")"}},
                       {R"({"type": "string", "pattern": "^a|b$"})", {R"("ax")", R"("xb")"}, {R"("xa")", R"("b\n")"}},
                       {R"({"type": "string", "pattern": "\\ba\\b"})", {R"("a")", R"("x.a y")"}, {R"("ab")"}},
                       {R"({"type": "string", "pattern": "^.{1,4000}$"})", {R"("a")"}, {R"("")", R"("a\n")"}},
                   });
}

TEST(Pattern, AFaultyOneIsRefusedWithItsCause) {
  expect_refusals(Kind::kRegex, {{"(a", "')' is missing"},
                                 {"a)", "has no '('"},
                                 {"[a", "']' is missing"},
                                 {"*a", "nothing to repeat"},
                                 {"[z-a]", "backwards"},
                                 {"a{2,1}", "out of order"},
                                 {R"(\p{Nope})", "property 'Nope'"},
                                 {R"(\q)", R"(\q is unknown)"},
                                 {"[[:alpha:]]", "POSIX"},
                                 {"(?>a)", "unsupported"},
                                 {"a(?!)", "no text fits"},
                                 {std::string(200, '('), "100 groups"}});
}

TEST(Choice, AllowsEachTextAsItStands) {
  const auto grammar = compile({.kind = Kind::kChoice, .choices = {"yes", "yes.", "a\n\"щ\"", ""}});
  for (const char* text : {"yes", "yes.", "a\n\"щ\"", ""}) EXPECT_TRUE(allows(*grammar, text)) << text;
  for (const char* text : {"ye", "yes!", " yes"}) EXPECT_FALSE(allows(*grammar, text)) << text;
}

TEST(Ebnf, TakesAnyContextFreeGrammar) {
  expect_languages(Kind::kEbnf,
                   {
                       {"# Sums\r\nroot ::= root \"+\" term\r\n  | term  # left recursion\r\nterm ::= [0-9]{1, 2} | "
                        "\"(\" root \")\"\r\n",
                        {"1", "(1+22)+3"},
                        {"1+", "(1", "123"}},
                       {R"(root ::= "1" root "a" | "1" root "b" "a" | "b"?)", {"", "11aba", "1bba"}, {"1", "1aa"}},
                       {R"(root ::= a a b  a ::= b? b ::= a "x" | "")", {"", "xxx"}, {"y"}},
                       {R"(root ::= "\"" char* "\"" . char ::= [^"\\\n] | "\\" ["n] | "\x41\u0449")",
                        {"\"щ\\\"\"\n"},
                        {"\"\n\"a", "\"\\x\"a"}},
                       {R"(root ::= "a" endless | "b"  endless ::= "c" endless)", {"b"}, {"a", "ac"}},
                       {R"(root ::= root root | "a")", {std::string(100, 'a')}, {""}},
                       {R"(root ::= [ab] root | ".")", {std::string(3000, 'a') + "."}, {"a"}},
                   });
}

TEST(Ebnf, AFaultyOneIsRefusedWithItsLine) {
  expect_refusals(Kind::kEbnf, {{"start: WORD", "line 1: expected a rule such as"},
                                {"a ::= \"x\"", "'root' is not defined"},
                                {"root ::= a", "'a' is not defined"},
                                {"root ::= \"a\"\nroot ::= \"b\"", "line 2: the rule 'root' is defined twice"},
                                {"\n\nroot ::= \"a\nb ::= \"c\"", "line 3: a '\"' is missing"},
                                {"root ::= \"a\" root", "no text fits"}});
}

}  // namespace
}  // namespace lockstep
