#include "text/jinja/value.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/jinja/operators.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kAllocationBytes = 128;  // About what a value costs besides its contents.
constexpr size_t kSmallDict = 16;

struct Text {
  MarkedText text;
  Charge charge;
};

class Builtin : public Object {
 public:
  explicit Builtin(Function body) : body_(std::move(body)) { charge_.add(kAllocationBytes); }
  Value call(const Arguments& arguments) const override { return body_(arguments); }

 private:
  Function body_;
  Charge charge_;
};

thread_local std::vector<Value> changed_containers;

}  // namespace

Value Object::attribute(std::string_view /*name*/) const { return {}; }

Value::Value(MarkedText text) : type_(Type::kText) {
  auto shared = std::make_shared<Text>();
  shared->charge.add(kAllocationBytes + text.size() + text.user_ranges().size() * sizeof(MarkedText::Range));
  shared->text = std::move(text);
  shared_ = std::move(shared);
}

Value Value::undefined(const Value& name) { return {Type::kUndefined, name.is_text() ? name.shared_ : nullptr}; }
Value Value::list(std::vector<Value> items, Type type) { return {type, std::make_shared<List>(std::move(items))}; }
Value Value::dict(Type type) { return {type, std::make_shared<Dict>()}; }
Value Value::function(Function body) { return std::shared_ptr<Object>(std::make_shared<Builtin>(std::move(body))); }

Value Value::from_json(const Json& json, bool from_user) {
  const Nesting nesting;
  if (json.is_string()) return MarkedText(json.get<std::string>(), from_user);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return json.get<double>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_array()) {
    Value result = list();
    for (const Json& item : json) result.as_list().push_back(from_json(item, from_user));
    return result;
  }
  if (!json.is_object()) return none();
  Value result = dict();
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    result.as_dict().set(MarkedText(key, from_user), from_json(item, from_user));
  }
  return result;
}

Value Value::parse_json(const MarkedText& text) {
  spend(text.size());
  check_room(text.size() * sizeof(Json));
  return from_json(lockstep::parse_json(text.str(), "a string"), !text.user_ranges().empty());
}

bool Value::is_true() const {
  if (is_integral()) return integer_ != 0;
  if (is_text()) return as_text().size() != 0;
  if (is_dict()) return as_dict().size() != 0;
  if (type_ == Type::kReal) return real_ != 0;
  if (type_ == Type::kList || type_ == Type::kTuple) return as_list().size() != 0;
  return !is_nothing();
}

Value Value::marked_safe() const {
  Value safe = *this;
  safe.integer_ = 1;
  return safe;
}

bool Value::is_same(const Value& other) const {
  return type_ == other.type_ && shared_ == other.shared_ && (!is_number() || as_real() == other.as_real());
}

void Value::refuse(std::string_view wanted) const {
  constexpr const char* kNames[] = {"undefined", "none",  "bool",      "int",  "float",     "str",
                                    "list",      "tuple", "generator", "dict", "namespace", "function"};
  if (is_defined()) fail<UsageError>("expected {} but found {}", wanted, kNames[static_cast<size_t>(type_)]);
  if (!shared_) fail<UsageError>("expected {} but the value is undefined", wanted);
  fail<UsageError>("'{:.100}' is undefined", static_cast<const Text*>(shared_.get())->text.str());
}

int64_t Value::as_integer() const {
  if (!is_integral()) refuse("an integer");
  return integer_;
}

double Value::as_real() const {
  if (!is_number()) refuse("a number");
  return is_integral() ? static_cast<double>(integer_) : real_;
}

const MarkedText& Value::as_text() const {
  if (!is_text()) refuse("a string");
  return static_cast<const Text*>(shared_.get())->text;
}

List& Value::as_list() const {
  if (!is_list()) refuse("a list");
  return *static_cast<List*>(shared_.get());
}

Dict& Value::as_dict() const {
  if (!is_dict() && type_ != Type::kNamespace) refuse("a mapping");
  return *static_cast<Dict*>(shared_.get());
}

const Object& Value::as_object() const {
  if (type_ != Type::kObject) refuse("a function");
  return *static_cast<const Object*>(shared_.get());
}

void release(std::vector<Value>& values) {
  thread_local std::vector<std::shared_ptr<void>>* waiting = nullptr;
  std::vector<std::shared_ptr<void>> own;
  const bool outermost = waiting == nullptr;
  if (outermost) waiting = &own;
  for (Value& value : values) {
    if (value.type_ > Value::Type::kText) waiting->push_back(std::move(value.shared_));
  }
  values.clear();
  if (!outermost) return;
  while (!own.empty()) {
    const std::shared_ptr<void> last = std::move(own.back());
    own.pop_back();
  }
  waiting = nullptr;
}

List::List(std::vector<Value> items) : items_(std::move(items)) {
  spend(items_.size() / 2);
  charge_.add(kAllocationBytes + items_.size() * sizeof(Value));
}

void List::insert(size_t index, Value item) {
  spend((size() - index) / 4);
  charge_.add(2 * sizeof(Value));
  items_.insert(items_.begin() + static_cast<ptrdiff_t>(index), std::move(item));
}

Value List::remove(size_t index) {
  spend((size() - index) / 4);
  Value item = std::move(items_[index]);
  items_.erase(items_.begin() + static_cast<ptrdiff_t>(index));
  return item;
}

const Value* Dict::find(const Value& key) const {
  if (!key.is_text()) {
    const auto found = std::ranges::find_if(keys_, [&](const Value& other) { return equal(other, key); });
    return found == keys_.end() ? nullptr : &values_[found - keys_.begin()];
  }
  const std::string_view text = key.as_string();
  if (text.size() >= 16) spend(text.size() / 16);
  if (text_index_) {
    const auto found = text_index_->find(text);
    return found == text_index_->end() ? nullptr : &values_[found->second];
  }
  for (size_t i = 0; i < size(); ++i) {
    if (keys_[i].is_text() && keys_[i].as_string() == text) return &values_[i];
  }
  return nullptr;
}

void Dict::set(const Value& key, Value value) {
  if (const Value* found = find(key)) {
    values_[static_cast<size_t>(found - values_.data())] = std::move(value);
    return;
  }
  if (key.type() > Value::Type::kText && key.type() != Value::Type::kTuple) key.refuse("a key");
  charge_.add(kAllocationBytes);
  keys_.push_back(key);
  values_.push_back(std::move(value));
  index_new_keys();
}

void Dict::index_new_keys() {
  if (size() <= kSmallDict) return;
  if (!text_index_) text_index_ = std::make_unique<std::unordered_map<std::string_view, size_t>>();
  for (; indexed_ < size(); ++indexed_) {
    if (!keys_[indexed_].is_text()) continue;
    spend(4 + keys_[indexed_].as_string().size() / 16);
    text_index_->emplace(keys_[indexed_].as_string(), indexed_);
  }
}

void Dict::remove(const Value& key) {
  const Value* found = find(key);
  if (found == nullptr) return;
  const ptrdiff_t index = found - values_.data();
  spend(size());
  text_index_.reset();
  indexed_ = 0;
  keys_.erase(keys_.begin() + index);
  values_.erase(values_.begin() + index);
  index_new_keys();
}

void Dict::clear() {
  text_index_.reset();
  indexed_ = 0;
  release(keys_);
  release(values_);
}

const Value& Arguments::get(size_t position, std::string_view name) const {
  static const Value kAbsent{};
  if (position < positional.size()) return positional[position];
  for (const auto& [key, value] : named) {
    if (key.as_string() == name) return value;
  }
  return kAbsent;
}

Value Arguments::get_or(size_t position, std::string_view name, const Value& otherwise) const {
  const Value& value = get(position, name);
  return value.is_defined() ? value : otherwise;
}

Arguments Arguments::after(size_t count) const {
  return {{positional.begin() + static_cast<ptrdiff_t>(std::min(count, positional.size())), positional.end()}, named};
}

void CycleBreaker::note(const Value& container, const Value& stored) {
  if (stored.type() <= Value::Type::kText) return;
  if (!changed_containers.empty() && changed_containers.back().is_same(container)) return;
  check_room(2 * changed_containers.size() * sizeof(Value));
  changed_containers.push_back(container);
}

CycleBreaker::~CycleBreaker() {
  for (const Value& container : std::exchange(changed_containers, {})) {
    if (container.is_list()) {
      container.as_list().clear();
    } else {
      container.as_dict().clear();
    }
  }
}

}  // namespace lockstep::jinja
