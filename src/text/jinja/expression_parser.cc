#include "text/jinja/expression_parser.h"

#include <charconv>

namespace lockstep::jinja {
namespace {

using Kind = Expression::Kind;
using Node = ExpressionParser::Node;

struct Spelling {
  std::string_view text;
  Operator op;
  size_t level;  // Higher binds tighter.
};

constexpr size_t kComparisonLevel = 0;
constexpr size_t kUnaryLevel = 5;
constexpr Spelling kOperators[] = {
    {"==", Operator::kEqual, 0},       {"!=", Operator::kNotEqual, 0}, {"<", Operator::kLess, 0},
    {"<=", Operator::kLessOrEqual, 0}, {">", Operator::kGreater, 0},   {">=", Operator::kGreaterOrEqual, 0},
    {"in", Operator::kIn, 0},          {"+", Operator::kAdd, 1},       {"-", Operator::kSubtract, 1},
    {"~", Operator::kConcatenate, 2},  {"*", Operator::kMultiply, 3},  {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3}, {"%", Operator::kModulo, 3},    {"**", Operator::kPower, 4},
};

std::optional<Operator> skip_operator(ExpressionParser& parser, size_t level) {
  if (level == kComparisonLevel && parser.is_at("in", 1) && parser.skip("not") && parser.skip("in")) {
    return Operator::kNotIn;
  }
  for (const Spelling& spelling : kOperators) {
    if (spelling.level == level && parser.skip(spelling.text)) return spelling.op;
  }
  return std::nullopt;
}

}  // namespace

bool ExpressionParser::is_at(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) && token.text == text;
}

bool ExpressionParser::skip(std::string_view text) {
  if (!is_at(text)) return false;
  ++position_;
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!skip(text)) refuse(fmt::format("'{}'", text));
}

const Token& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  if (peek().kind != kind) refuse(description);
  return tokens_[position_++];
}

void ExpressionParser::refuse(std::string_view wanted) const {
  if (peek().kind == Token::Kind::kEnd) fail("line {}: expected {} but the template ends", peek().line, wanted);
  fail("line {}: expected {} but found '{:.40}'", peek().line, wanted, peek().text);
}

Node ExpressionParser::make(Kind kind, std::vector<Node> operands, Value value) {
  program_.expressions.push_back({kind, std::move(operands), std::move(value)});
  return &program_.expressions.back();
}

Node ExpressionParser::binary(Operator op, Node left, Node right) {
  program_.expressions.push_back({Kind::kOperator, {left, right}, {}, op});
  return &program_.expressions.back();
}

Node ExpressionParser::tuple_of(Rule item) {
  std::vector<Node> items = {(this->*item)()};
  if (!is_at(",")) return items[0];
  while (skip(",") && peek().kind != Token::Kind::kClose && !is_at(")") && !is_at("in"))
    items.push_back((this->*item)());
  return make(Kind::kTuple, std::move(items));
}

Node ExpressionParser::expressions(bool with_conditional) {
  return tuple_of(with_conditional ? &ExpressionParser::expression : &ExpressionParser::disjunction);
}

Node ExpressionParser::targets() { return tuple_of(&ExpressionParser::target); }

Node ExpressionParser::target() {
  const Nesting nesting;
  if (skip("(")) {
    const Node inner = targets();
    expect(")");
    return inner;
  }
  const Node variable = make(Kind::kVariable, {}, name());
  return skip(".") ? make(Kind::kAttribute, {variable}, name()) : variable;
}

std::vector<Node> ExpressionParser::parameters() {
  std::vector<Node> list;
  for (expect("("); !skip(")");) {
    const Value label = name();
    list.push_back(make(Kind::kNamed, {skip("=") ? expression() : nullptr}, label));
    if (!is_at(")")) expect(",");
  }
  return list;
}

Node ExpressionParser::expression() {
  const Nesting nesting;
  Node node = disjunction();
  while (skip("if")) node = make(Kind::kConditional, {disjunction(), node, skip("else") ? expression() : nullptr});
  return node;
}

Node ExpressionParser::disjunction() {
  Node node = conjunction();
  while (skip("or")) node = make(Kind::kOr, {node, conjunction()});
  return node;
}

Node ExpressionParser::conjunction() {
  Node node = negation();
  while (skip("and")) node = make(Kind::kAnd, {node, negation()});
  return node;
}

Node ExpressionParser::negation() {
  const Nesting nesting;
  return skip("not") ? make(Kind::kNot, {negation()}) : comparison();
}

// a < b < c means a < b and b < c.
Node ExpressionParser::comparison() {
  Node left = arithmetic(kComparisonLevel + 1);
  Node chain = nullptr;
  while (const auto op = skip_operator(*this, kComparisonLevel)) {
    const Node right = arithmetic(kComparisonLevel + 1);
    const Node link = binary(*op, std::exchange(left, right), right);
    chain = chain == nullptr ? link : make(Kind::kAnd, {chain, link});
  }
  return chain == nullptr ? left : chain;
}

Node ExpressionParser::arithmetic(size_t level) {
  if (level == kUnaryLevel) return unary(true);
  Node node = arithmetic(level + 1);
  while (const auto op = skip_operator(*this, level)) node = binary(*op, node, arithmetic(level + 1));
  return node;
}

Node ExpressionParser::unary(bool with_filters) {
  const Nesting nesting;
  const bool negative = skip("-");
  Node node = nullptr;
  if (negative || skip("+")) {
    node = binary(Operator::kMultiply, make(Kind::kConstant, {}, int64_t{negative ? -1 : 1}), unary(false));
  } else {
    node = postfix(primary());
  }
  while (with_filters && (is_at("|") || is_at("is"))) {
    node = skip("|") ? filter(node) : test(node);
    if (is_at("(")) node = make(Kind::kCall, with_arguments(node));
  }
  return node;
}

Node ExpressionParser::primary() {
  if (skip("true") || skip("True")) return make(Kind::kConstant, {}, true);
  if (skip("false") || skip("False")) return make(Kind::kConstant, {}, false);
  if (skip("none") || skip("None")) return make(Kind::kConstant, {}, Value::none());
  if (peek().kind == Token::Kind::kName) return make(Kind::kVariable, {}, name());
  if (peek().kind == Token::Kind::kInteger || peek().kind == Token::Kind::kReal) return number();
  if (peek().kind == Token::Kind::kString) {
    std::string text;
    while (peek().kind == Token::Kind::kString) text += tokens_[position_++].text;
    return make(Kind::kConstant, {}, std::move(text));
  }
  if (skip("[")) return collection(Kind::kList, "]");
  if (skip("{")) return collection(Kind::kDict, "}");
  if (!skip("(")) refuse("an expression");
  const Node inner = is_at(")") ? make(Kind::kTuple, {}) : expressions();
  expect(")");
  return inner;
}

Node ExpressionParser::number() {
  const std::string_view text = peek().text;
  const auto read = [&](auto value) {
    if (std::from_chars(text.begin(), text.end(), value).ec != std::errc()) refuse("a smaller number");
    ++position_;
    return make(Kind::kConstant, {}, value);
  };
  return peek().kind == Token::Kind::kInteger ? read(int64_t{0}) : read(0.0);
}

Node ExpressionParser::collection(Kind kind, std::string_view closer) {
  std::vector<Node> items;
  while (!skip(closer)) {
    items.push_back(expression());
    if (kind == Kind::kDict) {
      expect(":");
      items.push_back(expression());
    }
    if (!is_at(closer)) expect(",");
  }
  return make(kind, std::move(items));
}

Node ExpressionParser::postfix(Node node) {
  while (true) {
    if (skip(".")) {
      node = peek().kind == Token::Kind::kInteger ? make(Kind::kItem, {node, number()})
                                                  : make(Kind::kAttribute, {node}, name());
    } else if (skip("[")) {
      node = subscript(node);
      expect("]");
    } else if (is_at("(")) {
      node = make(Kind::kCall, with_arguments(node));
    } else {
      return node;
    }
  }
}

Node ExpressionParser::subscript(Node owner) {
  const auto bound = [this]() -> Node { return is_at(":") || is_at("]") ? nullptr : expression(); };
  const Node start = is_at(":") ? nullptr : expression();
  if (!skip(":")) return make(Kind::kItem, {owner, start});
  return make(Kind::kSlice, {owner, start, bound(), skip(":") ? bound() : nullptr});
}

std::vector<Node> ExpressionParser::with_arguments(Node first) {
  std::vector<Node> operands = {first};
  if (!skip("(")) return operands;
  while (!skip(")")) {
    if (skip("*") || skip("**")) {
      operands.push_back(make(Kind::kUnpacked, {expression()}));
    } else if (is_at("=", 1)) {
      const Value label = name();
      expect("=");
      operands.push_back(make(Kind::kNamed, {expression()}, label));
    } else {
      operands.push_back(expression());
    }
    if (!is_at(")")) expect(",");
  }
  return operands;
}

Node ExpressionParser::filter(Node subject) {
  const Value label = name();
  return make(Kind::kFilter, with_arguments(subject), label);
}

Node ExpressionParser::test(Node subject) {
  expect("is");
  const bool negated = skip("not");
  const Value label = name();
  const bool bracketed = is_at("(");
  std::vector<Node> operands = with_arguments(subject);
  const bool starts_value = peek().kind >= Token::Kind::kName && peek().kind <= Token::Kind::kReal;
  const bool is_keyword = is_at("and") || is_at("or") || is_at("if") || is_at("else") || is_at("is");
  if (!bracketed && ((starts_value && !is_keyword) || is_at("[") || is_at("{"))) operands.push_back(postfix(primary()));
  const Node node = make(Kind::kTest, std::move(operands), label);
  return negated ? make(Kind::kNot, {node}) : node;
}

}  // namespace lockstep::jinja
