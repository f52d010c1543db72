#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/syntax.h"

namespace lockstep::jinja {

// A position among a template's tokens, and the grammar of expressions.
class ExpressionParser {
 public:
  using Node = const Expression*;

  ExpressionParser(std::vector<Token> tokens, Program& program) : tokens_(std::move(tokens)), program_(program) {}

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }
  // `text` is a name or a symbol.
  bool is_at(std::string_view text, size_t ahead = 0) const;
  bool skip(std::string_view text);
  void expect(std::string_view text);
  const Token& expect(Token::Kind kind, std::string_view description);
  [[noreturn]] void refuse(std::string_view wanted) const;

  Node expression();
  // One expression, or several with commas as a tuple. After a loop's sequence, an `if` belongs to the loop.
  Node expressions(bool with_conditional = true);
  // Names to assign to.
  Node targets();
  Node filter(Node subject);
  // A macro's, in brackets.
  std::vector<Node> parameters();
  Node make(Expression::Kind kind, std::vector<Node> operands, Value value = {});

 private:
  using Rule = Node (ExpressionParser::*)();

  Node binary(Operator op, Node left, Node right);
  Node tuple_of(Rule item);
  Node target();
  Node disjunction();
  Node conjunction();
  Node negation();
  Node comparison();
  Node arithmetic(size_t level);
  Node unary(bool with_filters);
  Node primary();
  Node number();
  Node collection(Expression::Kind kind, std::string_view closer);
  Node postfix(Node node);
  Node subscript(Node owner);
  Node test(Node subject);
  // `first`, then the arguments in brackets if there are any.
  std::vector<Node> with_arguments(Node first);
  Value name() { return expect(Token::Kind::kName, "a name").text; }

  std::vector<Token> tokens_;
  size_t position_ = 0;
  Program& program_;
};

}  // namespace lockstep::jinja
