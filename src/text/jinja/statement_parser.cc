#include "text/jinja/expression_parser.h"

namespace lockstep::jinja {
namespace {

using Kind = Statement::Kind;

class StatementParser {
 public:
  StatementParser(std::string_view source, Program& program) : in_(tokenize(source), program), program_(program) {}

  // Stops before the name of one of the tags in `ends`, or at the template's end if there are none.
  Body body(std::initializer_list<std::string_view> ends) {
    const Nesting nesting;
    Body statements;
    while (in_.peek().kind != Token::Kind::kEnd) {
      const Token& token = in_.expect(in_.peek().kind, "");
      for (const std::string_view end : ends) {
        if (token.kind == Token::Kind::kBlockOpen && in_.is_at(end)) return statements;
      }
      Statement& statement = make(Kind::kPrint);
      statements.push_back(&statement);
      if (token.kind == Token::Kind::kData) {
        statement.value = in_.make(Expression::Kind::kConstant, {}, token.text);
        continue;
      }
      if (token.kind == Token::Kind::kPrintOpen) {
        statement.value = in_.expressions();
      } else {
        tag(statement);
      }
      close();
    }
    if (ends.size() > 0) in_.refuse(fmt::format("'{}'", *ends.begin()));
    return statements;
  }

 private:
  Statement& make(Kind kind) {
    program_.statements.push_back({kind, in_.peek().line});
    return program_.statements.back();
  }

  void close() { in_.expect(Token::Kind::kClose, "the end of the tag"); }

  Body block(std::initializer_list<std::string_view> ends) {
    in_.skip(":");
    close();
    return body(ends);
  }

  Body block_until(std::string_view end) {
    Body statements = block({end});
    in_.expect(end);
    return statements;
  }

  const Expression* filters(const Expression* first) {
    while (in_.skip("|")) first = in_.filter(first);
    return first;
  }

  void tag(Statement& statement) {
    using Rule = void (StatementParser::*)(Statement&);
    struct Tag {
      std::string_view name;
      Kind kind;
      Rule rest;
    };
    static constexpr Tag kTags[] = {
        {"if", Kind::kIf, &StatementParser::condition},
        {"for", Kind::kFor, &StatementParser::loop},
        {"set", Kind::kSet, &StatementParser::assignment},
        {"macro", Kind::kMacro, &StatementParser::macro},
        {"call", Kind::kCall, &StatementParser::call},
        {"filter", Kind::kFilter, &StatementParser::filter},
        {"with", Kind::kScope, &StatementParser::with},
        {"generation", Kind::kScope, &StatementParser::generation},
        {"do", Kind::kEvaluate, &StatementParser::value},
        {"print", Kind::kPrint, &StatementParser::value},
        {"break", Kind::kBreak, nullptr},
        {"continue", Kind::kContinue, nullptr},
    };
    for (const Tag& known : kTags) {
      if (!in_.skip(known.name)) continue;
      statement.kind = known.kind;
      if (known.rest != nullptr) (this->*known.rest)(statement);
      return;
    }
    in_.refuse("a tag that fits here");
  }

  void value(Statement& statement) { statement.value = in_.expressions(); }
  void generation(Statement& statement) { statement.body = block_until("endgeneration"); }

  void condition(Statement& first) {
    for (Statement* branch = &first;;) {
      branch->condition = in_.expressions();
      branch->body = block({"endif", "elif", "else"});
      if (in_.skip("endif")) return;
      if (in_.skip("else")) {
        branch->otherwise = block_until("endif");
        return;
      }
      in_.expect("elif");
      Statement& next = make(Kind::kIf);
      branch->otherwise = {&next};
      branch = &next;
    }
  }

  void loop(Statement& statement) {
    statement.target = in_.targets();
    in_.expect("in");
    statement.value = in_.expressions(false);
    if (in_.skip("if")) statement.condition = in_.expression();
    in_.skip("recursive");
    statement.body = block({"endfor", "else"});
    if (in_.skip("else")) statement.otherwise = block({"endfor"});
    in_.expect("endfor");
  }

  void assignment(Statement& statement) {
    statement.target = in_.targets();
    if (in_.skip("=")) return value(statement);
    statement.kind = Kind::kSetBlock;
    statement.value = filters(nullptr);
    statement.body = block_until("endset");
  }

  void macro(Statement& statement) {
    statement.target = in_.make(Expression::Kind::kVariable, {}, in_.expect(Token::Kind::kName, "a name").text);
    statement.parameters = in_.parameters();
    statement.body = block_until("endmacro");
  }

  void call(Statement& statement) {
    if (in_.is_at("(")) statement.parameters = in_.parameters();
    statement.value = in_.expression();
    if (statement.value->kind != Expression::Kind::kCall) in_.refuse("a call");
    statement.body = block_until("endcall");
  }

  void filter(Statement& statement) {
    statement.value = filters(in_.filter(nullptr));
    statement.body = block_until("endfilter");
  }

  void with(Statement& statement) {
    for (; in_.peek().kind != Token::Kind::kClose; in_.skip(",")) {
      Statement& assigned = make(Kind::kSet);
      assigned.target = in_.targets();
      in_.expect("=");
      assigned.value = in_.expression();
      statement.body.push_back(&assigned);
    }
    for (const Statement* inner : block_until("endwith")) statement.body.push_back(inner);
  }

  ExpressionParser in_;
  Program& program_;
};

}  // namespace

void parse(std::string_view source, Program& program) { program.body = StatementParser(source, program).body({}); }

}  // namespace lockstep::jinja
