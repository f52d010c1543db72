#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/json.h"
#include "text/jinja/budget.h"
#include "text/marked_text.h"

namespace lockstep::jinja {

class Arguments;
class Dict;
class List;
class Value;

using Function = std::function<Value(const Arguments&)>;

// Something with attributes of its own that may also be called: a macro, a built-in function, `loop`.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value attribute(std::string_view name) const;
  virtual Value call(const Arguments& arguments) const = 0;
};

// A Python value, as far as templates can tell. Copies share their text or container.
class Value {
 public:
  enum class Type : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kReal,
    kText,
    kList,
    kTuple,
    kGenerator,  // What map and select return: a list that is true even when empty.
    kDict,
    kNamespace,
    kObject,
  };

  Value() = default;
  Value(bool value) : type_(Type::kBool), integer_(value) {}
  Value(int64_t value) : type_(Type::kInteger), integer_(value) {}
  Value(size_t value) : Value(static_cast<int64_t>(value)) {}
  Value(double value) : type_(Type::kReal), real_(value) {}
  Value(MarkedText text);
  Value(std::string text) : Value(MarkedText(std::move(text))) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(std::shared_ptr<Object> object) : type_(Type::kObject), shared_(std::move(object)) {}

  // `name` is a text, kept for the message if the value is used.
  static Value undefined(const Value& name);
  static Value none() { return Value(Type::kNone, nullptr); }
  static Value list(std::vector<Value> items = {}, Type type = Type::kList);
  static Value dict(Type type = Type::kDict);
  static Value function(Function body);
  // With `from_user`, all its strings and keys are marked as users' text.
  static Value from_json(const Json& json, bool from_user = false);
  // Marks all strings if any of `text` is marked. Throws an Error if it is not JSON.
  static Value parse_json(const MarkedText& text);

  Type type() const { return type_; }
  bool is_defined() const { return type_ != Type::kUndefined; }
  bool is_nothing() const { return type_ <= Type::kNone; }
  bool is_integral() const { return type_ == Type::kBool || type_ == Type::kInteger; }
  bool is_number() const { return is_integral() || type_ == Type::kReal; }
  bool is_text() const { return type_ == Type::kText; }
  bool is_list() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  bool is_dict() const { return type_ == Type::kDict; }
  bool is_true() const;
  bool is_same(const Value& other) const;

  // A copy of this text that, like Python's Markup, escapes for HTML any other text that `+` joins to it.
  Value marked_safe() const;
  bool is_safe() const { return is_text() && integer_ != 0; }

  // Each throws if the value is of another kind.
  int64_t as_integer() const;
  double as_real() const;
  const MarkedText& as_text() const;
  const std::string& as_string() const { return as_text().str(); }
  List& as_list() const;
  Dict& as_dict() const;
  const Object& as_object() const;
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  friend void release(std::vector<Value>& values);
  Value(Type type, std::shared_ptr<void> shared) : type_(type), shared_(std::move(shared)) {}

  Type type_ = Type::kUndefined;
  union {
    int64_t integer_ = 0;
    double real_;
  };
  std::shared_ptr<void> shared_;
};

// Empties `values` without recursion, however deeply they nest.
void release(std::vector<Value>& values);

class List {
 public:
  explicit List(std::vector<Value> items);
  ~List() { release(items_); }

  const std::vector<Value>& items() const { return items_; }
  size_t size() const { return items_.size(); }
  const Value& operator[](size_t index) const { return items_[index]; }
  void insert(size_t index, Value item);
  void push_back(Value item) { insert(size(), std::move(item)); }
  Value remove(size_t index);
  void clear() { release(items_); }

 private:
  std::vector<Value> items_;
  Charge charge_;
};

// Keeps its keys in order of insertion.
class Dict {
 public:
  ~Dict() { clear(); }

  size_t size() const { return keys_.size(); }
  const std::vector<Value>& keys() const { return keys_; }
  const std::vector<Value>& values() const { return values_; }
  // Valid until the next change.
  const Value* find(const Value& key) const;
  void set(const Value& key, Value value);
  void remove(const Value& key);
  void clear();

 private:
  void index_new_keys();

  std::vector<Value> keys_;
  std::vector<Value> values_;
  std::unique_ptr<std::unordered_map<std::string_view, size_t>> text_index_;  // Only large dicts have one.
  size_t indexed_ = 0;
  Charge charge_;
};

class Arguments {
 public:
  // The argument at `position` or called `name`; undefined if there is neither.
  const Value& get(size_t position, std::string_view name = {}) const;
  Value get_or(size_t position, std::string_view name, const Value& otherwise) const;
  // Without the first `count` positional ones.
  Arguments after(size_t count) const;

  std::vector<Value> positional;
  std::vector<std::pair<Value, Value>> named;
};

// Only changing a container can make it hold itself. While this lives, such changes are noted, and the containers are
// emptied at its end so that no cycle leaks.
class CycleBreaker {
 public:
  CycleBreaker() = default;
  CycleBreaker(const CycleBreaker&) = delete;
  CycleBreaker& operator=(const CycleBreaker&) = delete;
  ~CycleBreaker();

  // Call it before `stored` is put into `container`.
  static void note(const Value& container, const Value& stored);
};

}  // namespace lockstep::jinja
