#include <gmock/gmock.h>

#include <stop_token>

#include "base/cancelled.h"
#include "text/grammar_fixtures.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;
using testing::HasSubstr;

void expect_schemas(const std::vector<Language>& languages) { expect_languages(Kind::kJsonSchema, languages); }

std::string listed(int count, std::string_view format) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i == 0 ? "" : ",") + fmt::format(fmt::runtime(format), i);
  return text;
}

TEST(Schema, StringsAreMeasuredAndMatchedOnceDecoded) {
  expect_schemas({
      {R"({"type": "string"})",
       {R"("")", R"("a\n\t\"\\\/\b\f\r\u0000\u00e9\uD83E\udd8a")", "\"щ🦊\x7F<b>\""},
       {"\"a\tb\"", R"("\x41")", R"("\ud83e")", R"("\udd8a")", R"("\ud83e\u0041")", R"("\u12")", "5"}},
      {R"({"type": "string", "minLength": 2, "maxLength": 3})",
       {R"("a\n")", R"("щ🦊")", R"("\ud83e\udd8a\u0041\"")"},
       {R"("\u0041")", R"("\ud83e\udd8a")", R"("abcd")", "\"a\t\""}},
      {R"({"type": "string", "pattern": "a\\n\"", "maxLength": 5})",
       {R"("a\n\"")", R"("x\u0061\u000a\"y")"},
       {R"("a\\n\"")", R"("xya\n\"y")"}},
      {R"({"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 5})",
       {R"("abab")"},
       {R"("ab")", R"("ababab")"}},
      {R"({"enum": ["é", "a/b", "🦊", "x\ny"]})",
       {R"("\u00E9")", R"("a\/b")", R"("\ud83e\udd8a")", R"("x\ny")"},
       {R"("e")", R"("a")"}},
      {R"({"enum": ["a", "bb", 3], "minLength": 2})", {R"("bb")", "3"}, {R"("a")"}},
  });
}

TEST(Schema, FormatsAreEnforced) {
  const auto format = [](const char* name) { return fmt::format(R"({{"type": "string", "format": "{}"}})", name); };
  expect_schemas({
      {format("date"),
       {R"("2024-02-29")", R"("2000-02-29")", R"("0001-12-31")"},
       {R"("2023-02-29")", R"("1900-02-29")", R"("2024-02-31")", R"("2024-04-31")", R"("0000-01-01")"}},
      {format("date-time"),
       {R"("2024-01-31T23:59:59.25+05:30")"},
       {R"("2024-01-31T24:00:00Z")", R"("2024-01-31T10:00:00")"}},
      {format("duration"), {R"("P1Y2DT3M")", R"("P2W")"}, {R"("P")", R"("P1DT")", R"("P1Y2W")"}},
      {format("ipv4"), {R"("10.0.255.1")"}, {R"("10.0.256.1")", R"("010.0.0.1")"}},
      {format("ipv6"),
       {R"("::")", R"("1::2:1.2.3.4")", R"("1:2:3:4:5:6:7::")"},
       {R"("1::2::3")", R"("1:2:3:4:5:6:7")", R"("1:2:3:4::5:6:7:8")"}},
      {format("email"), {R"("a.b+c@d-e.org")"}, {R"("a..b@c")", R"("a@-c")"}},
      {format("uuid"), {R"("123e4567-e89b-12d3-A456-426614174000")"}, {R"("123e4567")"}},
      {R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})",
       {R"("https://u@a.b:80/c%20d?e=f#g")", R"("urn:a:b")"},
       {R"("/relative")", R"("http://a b")"}},
      {format("made-up"), {R"("anything")"}, {"1"}},
  });
  EXPECT_EQ(fault_of({Kind::kJsonSchema, format("regex")}, R"x("(a)\\1")x"), "");
  EXPECT_NE(fault_of({Kind::kJsonSchema, format("regex")}, R"("(a")"), "");
}

TEST(Schema, ABoundLeavesEveryNumberInsideItAsItIs) {
  expect_schemas({
      {R"({"type": "number"})",
       {"0", "-0.0", "6.02e23", "1E+5", "-12.5e-07", "3.14159265358979323846264338327950288"},
       {"01", "1.", "-", "1e", ".5", "1e999", "+1"}},
      {R"({"type": "number", "minimum": 0, "maximum": 1})",
       {"3e-05", "0.00000015", "1.000", "0.5e-3", "0", "1e0"},
       {"1.0000001", "-0.1", "2", "1e1"}},
      {R"({"type": "number", "minimum": 1e-8, "maximum": 1e-7})",
       {"5e-8", "0.00000005", "1.0E-7"},
       {"0", "1e-9", "1.1e-7"}},
      {R"({"type": "number", "exclusiveMinimum": -2, "exclusiveMaximum": 0})",
       {"-1.999", "-1e-300"},
       {"-2", "0", "-0.0", "-2.0e0"}},
      {R"({"type": "number", "minimum": 0, "exclusiveMinimum": true})", {"0.1", "7"}, {"0"}},
      {R"({"type": "integer", "minimum": -5, "maximum": 18446744073709551615})",
       {"-5", "18446744073709551615"},
       {"-6", "18446744073709551616", "0.5"}},
      {R"({"type": "integer", "minimum": 100})", {"100", "99999999999999999999999"}, {"99", "-100"}},
      {R"({"type": "number", "multipleOf": 0.01, "maximum": 20})",
       {"19.99", "0.07", "-3", "1.5e1", "0.100"},
       {"0.001", "20.01", "1e-3"}},
      {R"({"type": "integer", "multipleOf": 7, "minimum": 1000000, "maximum": 1000010})",
       {"1000006"},
       {"1000007", "7"}},
      {R"({"type": "number", "allOf": [{"multipleOf": 0.4}, {"multipleOf": 0.6}], "not": {"type": "integer"}})",
       {"1.2", "-2.4"},
       {"0.4", "6", "0"}},
      {R"({"enum": [1, 2.5, -30]})", {"1", "1.0", "2.50", "-3e1"}, {"2", "25", "30"}},
  });
}

TEST(Schema, ANumberIsInRangeAlsoOnceAClientHasRoundedIt) {
  EXPECT_FALSE(allows(*of_schema(R"({"type": "number", "exclusiveMaximum": 1})"), "0.99999999999999999999"));
  EXPECT_FALSE(allows(*of_schema(R"({"type": "number", "exclusiveMinimum": 0})"), "1e-400"));
  EXPECT_FALSE(allows(*of_schema(R"({"multipleOf": 3})"), "1271005011e10"));
  EXPECT_TRUE(allows(*of_schema(R"({"type": "number", "exclusiveMaximum": 1})"), "0.9999999999999998"));
}

TEST(Schema, DigitsThatNeedAnExponentEndWhereADoubleDoes) {
  const auto grammar = of_schema(R"({"type": "number", "minimum": 0, "maximum": 1})");
  EXPECT_TRUE(allows(*grammar, "9.5555555555555555e-1"));
  EXPECT_FALSE(allows(*grammar, "9.55555555555555555e-1"));
  EXPECT_TRUE(allows(*grammar, "0.955555555555555555555555"));
}

TEST(Schema, AStrictFormatHasOnlyTheNamesThatItLists) {
  const auto grammar = compile({.kind = Kind::kJsonSchema,
                                .text = R"({"properties": {"a": {"properties": {"b": {}}},
      "open": {"properties": {}, "additionalProperties": true}, "map": {"type": "object"}}})",
                                .is_strict = true});
  EXPECT_TRUE(allows(*grammar, R"({"a": {"b": 1}, "open": {"x": 1}, "map": {"y": 1}})"));
  EXPECT_FALSE(allows(*grammar, R"({"a": {"x": 1}})"));
  EXPECT_FALSE(allows(*grammar, R"({"x": 1})"));
}

TEST(Schema, IntegersAreWrittenInDigits) {
  for (const char* schema : {R"({"type": "integer"})", R"({"enum": [7, "a"]})"}) {
    EXPECT_TRUE(allows(*of_schema(schema), "7"));
    EXPECT_FALSE(allows(*of_schema(schema), "7.0") || allows(*of_schema(schema), "7e0"));
  }
  EXPECT_TRUE(allows(*of_schema(R"({"const": 7.0})"), "7.0"));
}

TEST(Schema, Arrays) {
  expect_schemas({
      {R"({"type": "array", "minItems": 1, "maxItems": 2})", {"[1]", "[ {}, [] ]"}, {"[]", "[1,2,3]", "[1,]"}},
      {R"({"type": "array", "items": [{"type": "null"}, {"type": "boolean"}], "additionalItems": false})",
       {"[]", "[null, true]"},
       {"[true]", "[null, true, 1]"}},
      {R"({"type": "array", "prefixItems": [{"const": 1}], "items": {"type": "null"}})",
       {"[1, null, null]"},
       {"[1, 1]"}},
      {R"({"type": "array", "items": {"enum": [1, 2]}, "contains": {"const": 2}, "minContains": 2, "maxContains": 3, "maxItems": 4})",
       {"[2,2]", "[2,1,2,2]"},
       {"[1,2]", "[2,2,2,2]"}},
      {R"({"type": "array", "allOf": [{"prefixItems": [true]}], "unevaluatedItems": {"type": "null"}})",
       {"[1, null]"},
       {"[1, 2]"}},
      {R"({"const": [1, {"a": [], "b": null}]})", {R"([1, {"b": null, "a": []}])"}, {R"([1, {"a": []}])", "[1]"}},
  });
}

TEST(Schema, ItemsOfASetDifferAndItNeverRunsOutOfThem) {
  const auto set_of = [](const char* items) {
    return fmt::format(R"({{"type": "array", "uniqueItems": true, "items": {}}})", items);
  };
  expect_schemas({
      {set_of(R"({"enum": ["a", "ab", "щ", "ш", null]})"),
       {R"(["ab", null, "щ", "a", "ш"])"},
       {R"(["a", "ab", "a"])", R"(["щ", "\u0449"])", "[null, null]"}},
      {set_of(R"({"type": "integer", "minimum": 0, "maximum": 11})"), {"[1, 10, 11, 0]"}, {"[1, 10, 1]"}},
      {set_of(R"({"type": "string", "maxLength": 1})"),
       {R"(["", "a", "b"])"},
       {R"(["a", "b", "\u0061"])", R"(["", ""])"}},
      {set_of(R"({"enum": ["an", "bn"]})"), {R"(["bn","an"])"}, {R"(["an","an"])"}},
      {set_of(R"({"type": "string", "pattern": "^[ab]+$", "minLength": 2, "maxLength": 2})"),
       {R"(["ba","\u0062b","ab"])"},
       {R"(["ba","ba"])"}},
      {set_of("true"),
       {R"([1, "1", [1], {"1": 1}, {"1": 1, "a": 1}, true, [[1]]])"},
       {"[1, 1.0]", R"([{"a": "n", "b": [2]}, { "b": [2e0], "a": "n"}])", "[[], []]"}},
  });
}

TEST(Schema, PropertiesComeInAnyOrderAndOnce) {
  expect_schemas({
      {R"({"type": "object", "properties": {"a": {"type": "null"}, "ab": {"const": 1}, "b": true}, "required": ["a", "ab"], "additionalProperties": false})",
       {R"({"a": null, "ab": 1})", R"({"b": [], "ab": 1, "a": null})"},
       {R"({"a": null})", R"({"a": null, "ab": 1, "a": null})", R"({"a": null, "ab": 1, "c": 1})",
        R"({"a": null, "ab": 1,})"}},
      {R"({"type": "object", "properties": {"a": {"type": "null"}}})",
       {R"({"n": 1, "a": null, "": 2})"},
       {R"({"\u0061": 1})", R"({"n": 1, "n": 1})"}},
      {R"({"type": "object", "properties": {"ax": {"minimum": 5}}, "patternProperties": {"^a": {"type": "integer"}, "x$": {"maximum": 7}}, "additionalProperties": {"type": "null"}})",
       {R"({"ax": 6, "a": 9, "x": "s", "b": null})"},
       {R"({"ax": 8})", R"({"ax": 4})", R"({"abx": 0.5})", R"({"b": 1})"}},
      {R"({"type": "object", "propertyNames": {"enum": ["a", "b", "c"]}, "required": ["c"], "minProperties": 2, "maxProperties": 2})",
       {R"({"c": 1, "a": 1})"},
       {R"({"c": 1})", R"({"c": 1, "d": 1})", R"({"a": 1, "b": 1})"}},
      {R"({"type": "object", "properties": {"a": true, "b": true}, "dependencies": {"a": ["b"], "b": {"maxProperties": 2}}})",
       {"{}", R"({"a": 1, "b": 1})"},
       {R"({"a": 1})", R"({"b": 1, "c": 1, "d": 1})"}},
      {R"({"type": "object", "anyOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {"const": 1}}}], "unevaluatedProperties": false})",
       {R"({"a": 1, "b": 1})"},
       {R"({"a": 1, "b": 2})", R"({"c": 1})"}},
  });
}

TEST(Schema, AModelThatHasNotSeenTheSchemaIsLedToItsRequiredNames) {
  const auto grammar = of_schema(R"({"type": "object", "required": ["n"]})");
  EXPECT_TRUE(allows(*grammar, R"({"n": 1, "other": 1})"));
  EXPECT_FALSE(allows(*grammar, R"({"other": 1, "n": 1})"));
}

TEST(Schema, CombinationsAreExact) {
  expect_schemas({
      {R"({"type": "string", "anyOf": [{"format": "ipv4"}, {"const": "none"}, {"type": "integer"}]})",
       {R"("1.2.3.4")", R"("none")"},
       {"5", R"("x")"}},
      {R"({"$ref": "#/$defs/a~1b", "maximum": 5, "$defs": {"a/b": {"type": "integer"}}})", {"5"}, {"77", "1.5"}},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]})", {"1", "2.5"}, {"3", "1.5"}},
      {R"({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
       {R"({"b": 1})"},
       {"{}", R"({"a": 1, "b": 1})"}},
      {R"({"type": "array", "oneOf": [{"items": {"type": "null"}}, {"items": {"type": "boolean"}}]})",
       {"[null]", "[true]"},
       {"[]", "[null, true]"}},
      {R"({"type": "object", "not": {"additionalProperties": {"type": "null"}}, "maxProperties": 2})",
       {R"({"a": null, "b": 1})"},
       {R"({"a": null})", "{}"}},
      {R"({"type": "string", "not": {"enum": ["a", ""]}, "maxLength": 2})", {R"("ab")"}, {R"("a")", R"("")"}},
      {R"({"type": "object", "required": ["k"], "if": {"properties": {"k": {"const": 1}}}, "then": {"required": ["a"]}, "else": {"maxProperties": 1}})",
       {R"({"a": 0, "k": 1})", R"({"k": 2})"},
       {R"({"k": 1})", R"({"k": 2, "a": 0})"}},
      {R"({"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}], "nullable": true})",
       {R"("b")", "null"},
       {R"("c")"}},
      {R"({"minimum": 3, "maxLength": 1})", {"3", R"("a")", "[]"}, {"2", R"("ab")"}},
  });
}

TEST(Schema, References) {
  expect_schemas({
      {R"({"type": "array", "maxItems": 1, "items": {"$ref": "#"}})", {"[[[]]]"}, {"[[1]]"}},
      {R"({"$id": "https://a.example/x/root", "type": "array", "items": {"$ref": "../y/n#in"}, "$defs": {"n": {"$id": "/y/n", "$defs": {"m": {"$anchor": "in", "type": "null"}}}}})",
       {"[null]"},
       {"[1]"}},
      {R"({"$ref": "#/other/0/a%20b", "other": [{"a b": {"const": 1}}]})", {"1"}, {"2"}},
      {R"({"type": "object", "properties": {"next": {"$ref": "#/$defs/endless"}}, "$defs": {"endless": {"type": "object", "required": ["x"], "properties": {"x": {"$ref": "#/$defs/endless"}}}}})",
       {"{}"},
       {R"({"next": {}})"}},
  });
}

TEST(Schema, AmbiguousNestingCostsNoMoreThanItsDepth) {
  const auto grammar = of_schema(
      R"({"type": "array", "items": {"$ref": "#"}, "anyOf": [{"maxItems": 1}, {"maxItems": 2}, {"maxItems": 3}]})");
  EXPECT_TRUE(allows(*grammar, std::string(200, '[') + std::string(200, ']')));
  EXPECT_THAT(refusal_of([&] { allows(*grammar, std::string(2000, '[')); }), HasSubstr("nests more than 1000"));
}

TEST(Schema, WhatWouldMultiplyTheShapesIsLeftToTheCheckOfTheWholeAnswer) {
  const GrammarSpec spec{Kind::kJsonSchema, R"({"type": "array", "items": {"dependentRequired": {)" +
                                                listed(30, R"("a{0}": ["b{0}"])") + "}}}"};
  EXPECT_FALSE(allows(*compile(spec), R"([{"a0": 1}])"));
  EXPECT_TRUE(allows(*compile(spec), R"([{"a29": 1}])"));
  EXPECT_EQ(fault_of(spec, R"([{}, {"a29": 1}])"), "the value at /1 is invalid");
  EXPECT_EQ(fault_of(spec, R"([{"b29": 1, "a29": 1}])"), "");
}

TEST(Schema, LargeRealSchemasCompile) {
  EXPECT_TRUE(allows(*of_schema(R"({"enum": [)" + listed(15'000, R"("value {}")") + "]}"), R"("value 14999")"));
  EXPECT_TRUE(allows(*of_schema(R"({"properties": {)" + listed(3000, R"("field_{}": {{"type": "null"}})") + "}}"),
                     R"({"field_2999": null, "field_7": null})"));
  const auto kinds = of_schema(
      R"({"oneOf": [)" +
      listed(
          100,
          R"({{"type": "object", "required": ["k"], "properties": {{"k": {{"const": {0}}}, "v": {{"minimum": {0}}}}}}})") +
      "]}");
  EXPECT_TRUE(allows(*kinds, R"({"v": 99, "k": 99})"));
  EXPECT_FALSE(allows(*kinds, R"({"v": 98, "k": 99})"));
}

TEST(Schema, OneThatCannotBeUsedIsRefusedWithItsCause) {
  const std::string cases[][2] = {
      {"{", "line 1"},
      {R"({"type": "text"})", "'type': there is no type 'text'"},
      {R"({"minLength": -1})", "'minLength': must be a whole number"},
      {R"({"properties": {"a": 5}})", "'properties': a schema must be an object or a boolean, not 5"},
      {R"({"$ref": "other.json"})", "'other.json' names nothing"},
      {R"({"allOf": [{"$ref": "#"}]})", "leads back to itself"},
      {R"({"pattern": "(a)\\1"})", "back-reference"},
      {R"({"pattern": "a.{40}$"})", "too many states"},
      {R"({"pattern": "((a{999}){999}){999}"})", "too many states"},
      {R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})", "no value meets it"},
      {R"({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}})", "no value meets it"},
      {R"({"allOf": [)" + listed(40, R"({{"pattern": "a{}b"}})") + "]}", "too large or too complex"},
  };
  for (const auto& schema_and_cause : cases) {
    EXPECT_THAT(refusal_of([&] { of_schema(schema_and_cause[0]); }), HasSubstr(schema_and_cause[1]));
  }
}

TEST(Schema, CompilingCanBeStopped) {
  const std::stop_source source;
  source.request_stop();
  const GrammarCompiler compiler(test_tokenizer());
  EXPECT_THROW(compiler.compile({Kind::kJsonObject}, {}, source.get_token()), Cancelled);
  EXPECT_THROW(compiler.compile_matcher({Kind::kRegex, "a"}, source.get_token()), Cancelled);
}

}  // namespace
}  // namespace lockstep
