#include "text/jinja/template.h"

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace lockstep::jinja {
namespace {

using Type = Value::Type;

// Macros and loops keep their scope alive, so it is made of values, which the CycleBreaker can empty.
struct Scope {
  Value variables = Value::dict();
  std::shared_ptr<const Scope> parent;
};
using ScopePointer = std::shared_ptr<const Scope>;

ScopePointer inside(const ScopePointer& parent) { return std::make_shared<const Scope>(Scope{Value::dict(), parent}); }

enum class Flow : uint8_t { kNext, kBreak, kContinue };

class Loop : public Object {
 public:
  Loop(std::vector<Value> all, size_t depth, Function recurse)
      : items(Value::list(std::move(all))), depth_(depth), recurse_(std::move(recurse)) {}

  Value attribute(std::string_view name) const override {
    const List& list = items.as_list();
    if (name == "index0") return index;
    if (name == "index") return index + 1;
    if (name == "first") return index == 0;
    if (name == "last") return index + 1 == list.size();
    if (name == "length") return list.size();
    if (name == "revindex") return list.size() - index;
    if (name == "revindex0") return list.size() - index - 1;
    if (name == "depth") return depth_ + 1;
    if (name == "depth0") return depth_;
    if (name == "previtem" && index > 0) return list[index - 1];
    if (name == "nextitem" && index + 1 < list.size()) return list[index + 1];
    if (name == "changed") return change_detector();
    if (name != "cycle") return {};
    return Value::function([turn = index](const Arguments& choices) {
      return choices.get(turn % std::max<size_t>(1, choices.positional.size()));
    });
  }

  Value call(const Arguments& arguments) const override { return recurse_(arguments); }

  Value items;
  size_t index = 0;

 private:
  Value change_detector() const {
    return Value::function([seen = last_seen_](const Arguments& arguments) {
      const Value current = Value::list({Value::list(arguments.positional)});
      if (equal(seen, current)) return false;
      CycleBreaker::note(seen, current);
      seen.as_list().clear();
      seen.as_list().push_back(current.as_list()[0]);
      return true;
    });
  }

  Value last_seen_ = Value::list();  // The arguments of the last call of `changed`, if any.
  size_t depth_;
  Function recurse_;
};

class Interpreter {
 public:
  Flow run(const Body& body, const ScopePointer& scope, TextBuilder& out) {
    for (const Statement* statement : body) {
      const int outer_line = std::exchange(line, statement->line);
      const Flow flow = run(*statement, scope, out);
      line = outer_line;
      if (flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  int line = 0;  // Of the statement being run, for messages.

 private:
  Flow run(const Statement& statement, const ScopePointer& scope, TextBuilder& out) {
    using Kind = Statement::Kind;
    const Nesting nesting;
    switch (statement.kind) {
      case Kind::kPrint:
        print(evaluate(statement.value, scope), out);
        break;
      case Kind::kEvaluate:
        evaluate(statement.value, scope);
        break;
      case Kind::kIf:
        return run(evaluate(statement.condition, scope).is_true() ? statement.body : statement.otherwise, scope, out);
      case Kind::kFor:
        return run_loop(statement, evaluate(statement.value, scope), 0, scope, out);
      case Kind::kSet:
        assign(*statement.target, evaluate(statement.value, scope), scope);
        break;
      case Kind::kSetBlock:
        assign(*statement.target, filter_block(statement.value, statement.body, scope), scope);
        break;
      case Kind::kFilter:
        print(filter_block(statement.value, statement.body, scope), out);
        break;
      case Kind::kMacro:
        assign(*statement.target, make_macro(statement, scope), scope);
        break;
      case Kind::kCall: {
        Arguments arguments = evaluate_arguments(*statement.value, scope);
        arguments.named.emplace_back(caller_name_, make_macro(statement, scope));
        print(evaluate(statement.value->operands[0], scope).as_object().call(arguments), out);
        break;
      }
      case Kind::kScope:
        return run(statement.body, inside(scope), out);
      case Kind::kBreak:
        return Flow::kBreak;
      case Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow run_loop(const Statement& statement, const Value& sequence, size_t depth, const ScopePointer& scope,
                TextBuilder& out) {
    std::vector<Value> items = elements(sequence);
    if (statement.condition != nullptr) {
      const ScopePointer trial = inside(scope);
      std::erase_if(items, [&](const Value& item) {
        assign(*statement.target, item, trial);
        return !evaluate(statement.condition, trial).is_true();
      });
    }
    if (items.empty()) return run(statement.otherwise, inside(scope), out);
    // The scope is held weakly, since `loop` can be stored in it.
    const Function recurse = [this, &statement, depth, weak = std::weak_ptr(scope)](const Arguments& arguments) {
      if (weak.expired()) fail<UsageError>("a loop is called after its end");
      TextBuilder text;
      run_loop(statement, arguments.get(0), depth + 1, weak.lock(), text);
      return Value(text.take());
    };
    const auto loop = std::make_shared<Loop>(std::move(items), depth, recurse);
    ScopePointer turn = inside(scope);
    for (size_t index = 0; index < length(loop->items); ++index) {
      // A scope that gained no variables and that no macro holds can serve again.
      const size_t own_variables = 1 + std::max<size_t>(1, statement.target->operands.size());
      if (turn.use_count() > 1 || length(turn->variables) > own_variables) turn = inside(scope);
      spend(2);
      loop->index = index;
      turn->variables.as_dict().set(loop_name_, std::shared_ptr<Object>(loop));
      assign(*statement.target, loop->items.as_list()[index], turn);
      if (run(statement.body, turn, out) == Flow::kBreak) break;
    }
    return Flow::kNext;
  }

  void assign(const Expression& target, const Value& value, const ScopePointer& scope) {
    if (target.kind == Expression::Kind::kVariable) return scope->variables.as_dict().set(target.value, value);
    if (target.kind == Expression::Kind::kAttribute) {
      const Value owner = evaluate(target.operands[0], scope);
      if (owner.type() != Type::kNamespace) owner.refuse("a namespace");
      CycleBreaker::note(owner, value);
      return owner.as_dict().set(target.value, value);
    }
    const std::vector<Value> items = elements(value);
    if (items.size() != target.operands.size()) {
      fail<UsageError>("cannot unpack {} values into {} names", items.size(), target.operands.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(*target.operands[i], items[i], scope);
  }

  Value capture(const Body& body, const ScopePointer& scope) {
    TextBuilder text;
    run(body, scope, text);
    return text.take();
  }

  Value filter_block(const Expression* filter, const Body& body, const ScopePointer& scope) {
    const Nesting nesting;
    if (filter == nullptr) return capture(body, inside(scope));
    const Value subject = filter_block(filter->operands[0], body, scope);
    return apply_filter(filter->value.as_string(), subject, evaluate_arguments(*filter, scope));
  }

  Value make_macro(const Statement& definition, const ScopePointer& scope) {
    Value macro = Value::function([this, &definition, scope](const Arguments& arguments) {
      return capture(definition.body, bind_parameters(definition, arguments, scope));
    });
    for (const Scope* held = scope.get(); held != nullptr; held = held->parent.get()) {
      CycleBreaker::note(held->variables, macro);
    }
    return macro;
  }

  ScopePointer bind_parameters(const Statement& macro, const Arguments& arguments, const ScopePointer& outer) {
    ScopePointer scope = inside(outer);
    Dict& variables = scope->variables.as_dict();
    const size_t count = macro.parameters.size();
    const Value unused = Value::dict();
    for (const auto& [name, value] : arguments.named) unused.as_dict().set(name, value);
    const auto take_named = [&](const Value& name) {
      const Value* found = unused.as_dict().find(name);
      if (found == nullptr) return false;
      variables.set(name, *found);
      unused.as_dict().remove(name);
      return true;
    };
    take_named(caller_name_);
    for (size_t i = 0; i < count; ++i) {
      const Expression& parameter = *macro.parameters[i];
      if (i < arguments.positional.size()) {
        variables.set(parameter.value, arguments.positional[i]);
      } else if (!take_named(parameter.value)) {
        const Expression* otherwise = parameter.operands[0];
        variables.set(parameter.value, otherwise ? evaluate(otherwise, scope) : Value::undefined(parameter.value));
      }
    }
    if (!variables.find(varargs_name_)) {
      variables.set(varargs_name_, Value::list(arguments.after(count).positional, Type::kTuple));
    }
    if (!variables.find(kwargs_name_)) variables.set(kwargs_name_, unused);
    return scope;
  }

  // Those after the first operand.
  Arguments evaluate_arguments(const Expression& call, const ScopePointer& scope) {
    Arguments arguments;
    for (size_t i = 1; i < call.operands.size(); ++i) {
      const Expression& operand = *call.operands[i];
      if (operand.kind == Expression::Kind::kNamed) {
        arguments.named.emplace_back(operand.value, evaluate(operand.operands[0], scope));
      } else if (operand.kind != Expression::Kind::kUnpacked) {
        arguments.positional.push_back(evaluate(&operand, scope));
      } else {
        unpack(evaluate(operand.operands[0], scope), arguments);
      }
    }
    return arguments;
  }

  static void unpack(const Value& packed, Arguments& arguments) {
    for (const Value& item : elements(packed)) {
      if (packed.is_dict()) {
        arguments.named.emplace_back(item, get_item(packed, item));
      } else {
        arguments.positional.push_back(item);
      }
      if (arguments.named.size() + arguments.positional.size() > 1000)
        fail<UsageError>("a call has too many arguments");
    }
  }

  static Value look_up(const Value& name, const Scope* scope) {
    for (; scope != nullptr; scope = scope->parent.get()) {
      if (const Value* found = scope->variables.as_dict().find(name)) return *found;
      spend(1);
    }
    return Value::undefined(name);
  }

  Value evaluate_collection(const Expression& node, const ScopePointer& scope) {
    std::vector<Value> items;
    for (const Expression* operand : node.operands) items.push_back(evaluate(operand, scope));
    if (node.kind == Expression::Kind::kList) return Value::list(std::move(items));
    if (node.kind == Expression::Kind::kTuple) return Value::list(std::move(items), Type::kTuple);
    Value dict = Value::dict();
    for (size_t i = 0; i < items.size(); i += 2) dict.as_dict().set(items[i], items[i + 1]);
    return dict;
  }

  // A null expression is undefined.
  Value evaluate(const Expression* node, const ScopePointer& scope) {
    using Kind = Expression::Kind;
    if (node == nullptr) return {};
    const Nesting nesting;
    if (node->kind == Kind::kConstant) return node->value;
    if (node->kind == Kind::kVariable) return look_up(node->value, scope.get());
    if (node->kind >= Kind::kList && node->kind <= Kind::kDict) return evaluate_collection(*node, scope);
    const auto operand = [&](size_t index) { return evaluate(node->operands[index], scope); };
    Value first = operand(0);
    switch (node->kind) {
      case Kind::kAttribute:
        return get_attribute(first, node->value);
      case Kind::kItem:
        return get_item(first, operand(1));
      case Kind::kSlice:
        return get_slice(first, operand(1), operand(2), operand(3));
      case Kind::kOperator:
        return apply(node->op, first, operand(1));
      case Kind::kNot:
        return !first.is_true();
      case Kind::kAnd:
      case Kind::kOr:
        return first.is_true() == (node->kind == Kind::kOr) ? first : operand(1);
      case Kind::kConditional:
        return operand(first.is_true() ? 1 : 2);
      case Kind::kFilter:
        return apply_filter(node->value.as_string(), first, evaluate_arguments(*node, scope));
      case Kind::kTest:
        return apply_test(node->value.as_string(), first, evaluate_arguments(*node, scope));
      default:
        return first.as_object().call(evaluate_arguments(*node, scope));
    }
  }

  const Value loop_name_ = "loop";
  const Value caller_name_ = "caller";
  const Value varargs_name_ = "varargs";
  const Value kwargs_name_ = "kwargs";
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kMaxTemplateBytes) fail("the template is longer than {} bytes", kMaxTemplateBytes);
  auto program = std::make_shared<Program>();
  try {
    parse(source, *program);
  } catch (const LimitError& error) {
    throw Error(error.what());  // The fault of the template's file, not of a request.
  }
  program_ = std::move(program);
}

MarkedText Template::render(const std::function<void(Dict&)>& bind, std::time_t now, const Limits& limits) const {
  const Budget budget(limits);
  const CycleBreaker cycle_breaker;
  const ScopePointer scope = inside(nullptr);
  add_global_functions(scope->variables.as_dict(), now);
  bind(scope->variables.as_dict());
  Interpreter interpreter;
  TextBuilder text;
  try {
    interpreter.run(program_->body, scope, text);
  } catch (const LimitError&) {
    throw;
  } catch (const Refusal&) {
    throw;
  } catch (const Error& error) {
    fail<UsageError>("the template failed at line {}: {}", interpreter.line, error.what());
  }
  return text.take();
}

}  // namespace lockstep::jinja
