#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/operators.h"

namespace lockstep::jinja {

struct Token {
  enum class Kind : uint8_t { kData, kPrintOpen, kBlockOpen, kClose, kName, kString, kInteger, kReal, kSymbol, kEnd };
  Kind kind;
  std::string text;  // For a string, with its escapes resolved.
  int line;
};

// Handles whitespace as transformers has Jinja do: trim_blocks, lstrip_blocks, and no final newline.
std::vector<Token> tokenize(std::string_view source);

struct Expression {
  // The comments list the operands.
  enum class Kind : uint8_t {
    kConstant,     // None; see `value`.
    kVariable,     // None; `value` is the name.
    kAttribute,    // The owner; `value` is the name.
    kItem,         // The owner and the key.
    kSlice,        // The owner, start, stop and step; each of the three may be null.
    kList,         // The items.
    kTuple,        // The items.
    kDict,         // Keys and values in turn.
    kOperator,     // Left and right.
    kNot,          // One.
    kAnd,          // Left and right.
    kOr,           // Left and right.
    kConditional,  // The condition, the value if true, and the value if false or null.
    kCall,         // The function, then the arguments.
    kFilter,       // The subject, then the arguments; `value` is the name. A null subject is a block's text.
    kTest,         // As for a filter.
    kNamed,        // An argument's value or a parameter's default, which may be null; `value` is the name.
    kUnpacked,     // What follows * or ** among arguments.
  };
  Kind kind;
  std::vector<const Expression*> operands;
  Value value;
  Operator op = Operator::kAdd;
};

struct Statement;
using Body = std::vector<const Statement*>;

struct Statement {
  enum class Kind : uint8_t {
    kPrint,     // value
    kEvaluate,  // value, whose result is dropped
    kIf,        // condition, body, otherwise
    kFor,       // target in value, condition or null, body, otherwise
    kSet,       // target = value
    kSetBlock,  // target = body, through the filters in value if any
    kFilter,    // body, through the filters in value
    kMacro,     // target is the name; parameters, body
    kCall,      // value is a call, whose `caller` has the parameters and body
    kScope,     // body
    kBreak,
    kContinue,
  };
  Kind kind;
  int line;
  const Expression* target = nullptr;
  const Expression* value = nullptr;
  const Expression* condition = nullptr;
  std::vector<const Expression*> parameters;
  Body body;
  Body otherwise;
};

// Owns its nodes side by side, so that freeing a deep tree takes no recursion.
struct Program {
  std::deque<Expression> expressions;
  std::deque<Statement> statements;
  Body body;
};

// Throws an Error that gives the line.
void parse(std::string_view source, Program& program);

}  // namespace lockstep::jinja
