#include "text/reply/parameter_types.h"

#include <gtest/gtest.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <string>

#include "base/strings.h"
#include "text/fixtures.h"

namespace lockstep {
namespace {

// The arguments that Qwen's tags give for keys and values in turn. In `schema`, ' stands for ".
std::string arguments(std::string_view schema, const std::vector<std::string>& written, bool is_strict = false) {
  ReplyFormat format = format_with_tools(ToolSyntax::kTaggedXml, "{\"f\":" + replace_all(schema, "'", "\"") + "}");
  if (is_strict) format.strict_tools = {"f"};
  std::string call = "<tool_call>\n<function=f>\n";
  for (size_t i = 0; i < written.size(); i += 2) {
    call += "<parameter=" + written[i] + ">\n" + written[i + 1] + "\n</parameter>\n";
  }
  return replace_all(parse_reply(format, call + "</function>\n</tool_call>").calls.at(0).substr(1), "\"", "'");
}

TEST(ParameterTypes, ComeFromTheWholeSchema) {
  // & stands for an object whose v is a string, and @ for a string.
  for (const char* shape : {
           "{'oneOf': [{'properties': {'n': {}}}, &]}",
           "{'anyOf': [{'anyOf': [&]}, {'required': ['n']}]}",
           "{'allOf': [{'properties': {'v': {'description': 'V'}}}, &]}",
           "{'allOf': [{'properties': {'v': {'type': ['string', 'integer']}}}, &]}",
           "{'$ref': '#/$defs/A', '$defs': {'A': {'$ref': '#/$defs/b~1%20c/0'}, 'b/ c': [&]}}",
           "{'$ref': '#a', '$defs': {'A': {'$anchor': 'a', 'allOf': [&, {'$ref': '#'}]}}}",
           "{'$ref': 'a.json', 'definitions': {'A': {'$id': 'http://example.org/a.json', 'allOf': [&]}}}",
           "{'if': {'required': ['n']}, 'then': &}",
           "{'dependentSchemas': {'n': &}}",
           "{'additionalProperties': @}",
           "{'unevaluatedProperties': @, 'properties': {'n': {'type': 'integer'}}}",
           "{'patternProperties':{'^n':{'type':'integer'},'^[u-w]$':@},'additionalProperties':{'type':'number'}}",
           "{'properties':{'v':{'allOf':[{'$ref':'#/$defs/A'}]}},'$defs':{'A':{'anyOf':[@,{'type':'null'}]}}}",
           "{'properties': {'v': {'anyOf': [{'$ref': '#/properties/v'}, @]}}}",
           "{'properties': {'v': {'type': ['string', 'integer'], 'enum': ['1', '2']}}}",
           "{'properties': {'v': {'anyOf': [{'const': '10115'}, {'type': 'integer'}]}}}",
           "{'properties': {'v': {'pattern': '^[0-9]{5}$'}}}",
       }) {
    const std::string schema =
        replace_all(replace_all(shape, "&", "{'properties': {'v': @}}"), "@", "{'type': 'string'}");
    EXPECT_EQ(arguments(schema, {"v", "10115"}), "{'v':'10115'}") << schema;
  }
}

TEST(ParameterTypes, AMalformedSchemaSaysNothing) {
  for (const char* schema : {"null", "{'properties': 3, 'anyOf': {}, 'allOf': [1], '$ref': '#/no/1'}",
                             "{'properties': {'v': {'type': [1, 'any'], 'enum': 2, '$ref': 'http://a/b#%'}}}",
                             "{'patternProperties': {'(': {}}, 'dependencies': {'v': ['w']}}"}) {
    EXPECT_EQ(arguments(schema, {"v", "7"}), "{'v':7}") << schema;
  }
}

TEST(ParameterTypes, AnEarlierArgumentSelectsTheBranch) {
  const std::string schema = R"({'oneOf': [
      {'properties': {'kind': {'const': 'zip'}, 'v': {'type': 'string'}}},
      {'properties': {'kind': {'enum': ['count', 'size']}, 'v': {'type': 'integer'}}}]})";
  EXPECT_EQ(arguments(schema, {"kind", "zip", "v", "7"}), "{'kind':'zip','v':'7'}");
  EXPECT_EQ(arguments(schema, {"kind", "size", "v", "7"}), "{'kind':'size','v':7}");
  EXPECT_EQ(arguments(schema, {"v", "seven"}), "{'v':'seven'}");
}

TEST(ParameterTypes, OnlyALenientReadingRepairsAValue) {
  const std::string digits(100, '1');
  const std::string cases[][4] = {
      {"'type': 'string', 'nullable': true", "null", "null", "null"},
      {"'type': ['string', 'null']", "None", "null", "'None'"},
      {"'type': ['string', 'boolean']", "True", "true", "'True'"},
      {"'type': ['string', 'integer']", "3.5", "'3.5'", "'3.5'"},
      {"'type': ['string', 'integer']", digits, digits, digits},
      {"'type': ['string', 'array']", " [1, 2]", "[1,2]", "[1,2]"},
      {"'type': 'number'", "1e-999", "1e-999", "1e-999"},
      {"'type': 'number'", "1e999", "'1e999'", "'1e999'"},
      {"'type': 'integer'", "\"4\"", "4", "'\\'4\\''"},
      {"'type': 'array'", "\"[1]\"", "[1]", "'\\'[1]\\''"},
      {"'type': 'object'", "```json\n{}\n```", "{}", "'```json\\n{}\\n```'"},
      {"'enum': ['a']", "\"a\"", "'a'", "'\\'a\\''"},
      {"'anyOf': [{'const': 'a'}, {'type': 'string'}]", " a", "' a'", "' a'"},
  };
  for (const auto& [keywords, written, lenient, exact] : cases) {
    const std::string schema = "{'properties': {'v': {" + keywords + "}}}";
    EXPECT_EQ(arguments(schema, {"v", written}), "{'v':" + lenient + "}") << keywords;
    EXPECT_EQ(arguments(schema, {"v", written}, true), "{'v':" + exact + "}") << keywords;
  }
}

// Each level refers to the next twice, and each branch to a definition of its own.
TEST(ParameterTypes, TakeAboutLinearTime) {
  const auto cost = [](int size) {
    std::string definitions = "'last': {}";
    std::string branches = "{'$ref': '#/$defs/level0'}";
    for (int i = 0; i < size; ++i) {
      definitions += fmt::format(", 'd{0}': {{'properties': {{'p{0}': {{'$ref': '#/$defs/level0'}}}}}}", i);
      definitions += fmt::format(", 'level{0}': {{'type': 'string', 'anyOf': [{1}, {1}]}}", i,
                                 fmt::format("{{'$ref': '#/$defs/level{}'}}", i < 50 ? i + 1 : size));
      branches += fmt::format(", {{'$ref': '#/$defs/d{}'}}", i);
    }
    const Json schema =
        parse_json(replace_all("{'$defs': {" + definitions + "}, 'oneOf': [" + branches + "]}", "'", "\""), "");
    const std::clock_t start = std::clock();
    const ParameterTypes types(schema);
    for (int i = 0; i < size; ++i) EXPECT_TRUE(types.of("p" + std::to_string(i)).string);
    return std::clock() - start;
  };
  EXPECT_LT(cost(1000), 30 * cost(100));  // Quadratic work would cost a hundred times as much.
}

}  // namespace
}  // namespace lockstep
