#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lockstep::jinja {
namespace {

using Type = Value::Type;

constexpr size_t kByName = SIZE_MAX;  // The position of an argument that can only be named.

Value integer(int64_t value) { return value; }

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  spend(text.size() / 4);
  text = trim(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// `path` is as in "function.name" or "0"; none or undefined selects the item itself.
Value follow(Value item, Self path) {
  if (!path.is_text()) return path.is_nothing() ? item : get_item(item, path);
  for (const Value& part : split(path.as_text(), ".", -1)) {
    const auto index = parse_number<int64_t>(part.as_string());
    item = get_item(item, index ? Value(*index) : part);
  }
  return item;
}

struct Keyed {
  Value key;
  Value item;
};

std::vector<Keyed> with_keys(Self items, Self path, Self case_sensitive) {
  std::vector<Keyed> keyed;
  for (const Value& item : elements(items)) {
    const Value key = follow(item, path);
    keyed.push_back(
        {key.is_text() && !case_sensitive.is_true() ? change_case(key.as_text(), Case::kLower) : key, item});
  }
  return keyed;
}

bool key_is_less(const Keyed& a, const Keyed& b) { return less(a.key, b.key); }

Value sorted(std::vector<Keyed> keyed, bool reverse) {
  // A comparison involving NaN is no ordering, and std::stable_sort would then run out of bounds.
  std::vector<Keyed> merged(keyed.size());
  for (size_t width = 1; width < keyed.size(); width *= 2, keyed.swap(merged)) {
    const auto at = [&](size_t index) { return keyed.begin() + static_cast<ptrdiff_t>(std::min(index, keyed.size())); };
    for (size_t i = 0; i < keyed.size(); i += 2 * width) {
      std::merge(at(i), at(i + width), at(i + width), at(i + 2 * width), merged.begin() + static_cast<ptrdiff_t>(i),
                 [&](const Keyed& a, const Keyed& b) { return reverse ? key_is_less(b, a) : key_is_less(a, b); });
    }
  }
  Value result = Value::list();
  for (const Keyed& entry : keyed) result.as_list().push_back(entry.item);
  return result;
}

template <bool kLargest>
Value extreme(Self self, Args args) {
  const std::vector<Keyed> keyed = with_keys(self, args.get(1, "attribute"), args.get(0, "case_sensitive"));
  if (keyed.empty()) return {};
  return (kLargest ? std::max_element(keyed.begin(), keyed.end(), key_is_less)
                   : std::min_element(keyed.begin(), keyed.end(), key_is_less))
      ->item;
}

Value unique(Self self, Args args) {
  Dict seen;
  std::vector<Value> items;
  for (const auto& [key, item] : with_keys(self, args.get(1, "attribute"), args.get(0, "case_sensitive"))) {
    if (seen.find(key) == nullptr) items.push_back(item);
    seen.set(key, true);
  }
  return Value::list(std::move(items), Type::kGenerator);
}

Value group_by(Self self, Args args) {
  const Value& path = args.get(0, "attribute");
  const Value& case_sensitive = args.get(2, "case_sensitive");
  std::vector<Value> groups;
  Value last_key;
  for (const auto& [key, item] :
       with_keys(sorted(with_keys(self, path, case_sensitive), false), path, case_sensitive)) {
    if (groups.empty() || !equal(key, last_key)) {
      groups.push_back(Value::list({follow(item, path), Value::list()}, Type::kTuple));
    }
    groups.back().as_list()[1].as_list().push_back(item);
    last_key = key;
  }
  return Value::list(std::move(groups));
}

Value batch(Self self, Args args) {
  const auto size = static_cast<size_t>(args.get(0, "linecount").as_integer());
  const Value& fill = args.get(1, "fill_with");
  std::vector<Value> rows;
  for (const Value& item : elements(self)) {
    if (rows.empty() || length(rows.back()) == size) rows.push_back(Value::list());
    rows.back().as_list().push_back(item);
  }
  while (!fill.is_nothing() && !rows.empty() && length(rows.back()) < size) rows.back().as_list().push_back(fill);
  return Value::list(std::move(rows), Type::kGenerator);
}

Value slice_into_columns(Self self, Args args) {
  const int64_t count = args.get(0, "slices").as_integer();
  const Value& fill = args.get(1, "fill_with");
  const std::vector<Value> items = elements(self);
  Value columns = Value::list({}, Type::kGenerator);
  auto next = items.begin();
  for (int64_t i = 0; i < count; ++i, spend(1)) {
    const bool is_long = i < std::ssize(items) % count;
    const auto begin = std::exchange(next, next + std::ssize(items) / count + (is_long ? 1 : 0));
    const Value column = Value::list(std::vector(begin, next));
    if (!is_long && !fill.is_nothing()) column.as_list().push_back(fill);
    columns.as_list().push_back(column);
  }
  return columns;
}

std::vector<Value> elements_if_true(Self self) { return self.is_true() ? elements(self) : std::vector<Value>(); }

template <bool kKeep, bool kByAttribute>
Value select(Self self, Args args) {
  const Value& test = args.get(kByAttribute ? 1 : 0);
  const Arguments rest = args.after(kByAttribute ? 2 : 1);
  std::vector<Value> items;
  for (const Value& item : elements_if_true(self)) {
    const Value subject = kByAttribute ? follow(item, args.get(0)) : item;
    if ((test.is_defined() ? apply_test(test.as_string(), subject, rest) : subject.is_true()) == kKeep) {
      items.push_back(item);
    }
  }
  return Value::list(std::move(items), Type::kGenerator);
}

Value map(Self self, Args args) {
  const Arguments rest = args.after(1);
  std::vector<Value> items = elements_if_true(self);
  for (Value& item : items) {
    if (!args.positional.empty()) {
      item = apply_filter(args.get(0).as_string(), item, rest);
    } else if (item = follow(item, args.get(kByName, "attribute")); !item.is_defined()) {
      item = args.get(kByName, "default");
    }
  }
  return Value::list(std::move(items), Type::kGenerator);
}

Value to_real(Self self, Args args) {
  if (!self.is_defined()) self.refuse("a number");
  const auto number = self.is_text() ? parse_number<double>(self.as_string()) : std::nullopt;
  return self.is_number() ? Value(self.as_real()) : number ? Value(*number) : args.get_or(0, "default", 0.0);
}

Value to_integer(Self self, Args args) {
  if (self.is_integral()) return self.as_integer();
  if (const auto number = self.is_text() ? parse_number<int64_t>(self.as_string()) : std::nullopt) return *number;
  const double real = to_real(self, {{NAN}}).as_real();
  return std::abs(real) < 0x1p63 ? Value(static_cast<int64_t>(real)) : args.get_or(0, "default", integer(0));
}

Value round(Self self, Args args) {
  const int64_t digits = std::clamp<int64_t>(args.get_or(0, "precision", integer(0)).as_integer(), -300, 300);
  const std::string method = args.get_or(1, "method", "common").as_string();
  const double scale = std::pow(10.0, static_cast<double>(digits));
  if (method == "ceil") return std::ceil(self.as_real() * scale) / scale;
  if (method == "floor") return std::floor(self.as_real() * scale) / scale;
  const Value rounded = digits < 0 ? std::nearbyint(self.as_real() * scale) / scale
                                   : parse_number<double>(fmt::format("{:.{}f}", self.as_real(), digits)).value_or(0);
  return self.is_integral() ? to_integer(rounded, {}) : rounded;
}

Value indentation(Self width) { return width.is_text() ? width : apply(Operator::kMultiply, " ", width); }

Value indent(Self self, Args args) {
  const Value margin = indentation(args.get_or(0, "width", integer(4)));
  const std::vector<Value> lines = split_lines(apply(Operator::kAdd, self, "\n").as_text(), false);
  TextBuilder text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) text.append("\n");
    if (i == 0 ? args.get(1, "first").is_true() : lines[i].is_true() || args.get(2, "blank").is_true()) {
      text.append(margin.as_text());
    }
    text.append(lines[i].as_text());
  }
  return text.take();
}

Value truncate(Self self, Args args) {
  const Value size = args.get_or(0, "length", integer(255));
  const Value end = args.get_or(2, "end", "...");
  if (!less(apply(Operator::kAdd, size, args.get_or(3, "leeway", integer(5))), length(self))) return self;
  const Value kept = get_slice(self, {}, apply(Operator::kSubtract, size, length(end)), {});
  const size_t cut = args.get(1, "killwords").is_true() ? SIZE_MAX : find_last(kept.as_string(), " ");
  return apply(Operator::kAdd, kept.as_text().slice(0, std::min(cut, kept.as_text().size())), end);
}

Value escape_html(Self self, Args /*args*/) {
  if (self.is_safe()) return self;
  Value text = to_text(self);
  constexpr const char* kEntities[][2] = {
      {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
  for (const auto& [from, to] : kEntities) text = replace(text.as_text(), from, MarkedText(to), -1);
  return text.marked_safe();
}

Value count_words(Self self, Args /*args*/) {
  const Value text = to_text(self);
  size_t count = 0;
  bool in_word = false;
  for (size_t position = 0; position < text.as_text().size(); spend(1)) {
    const bool was_in_word = std::exchange(in_word, is_word_character(next_code_point(text.as_string(), position)));
    count += static_cast<size_t>(in_word && !was_in_word);
  }
  return count;
}

// With the arguments of transformers' filter, not those of Jinja's own.
Value dump_json_text(Self self, Args args) {
  JsonStyle style{args.get(0, "ensure_ascii").is_true(), args.get(3, "sort_keys").is_true()};
  if (const Value& width = args.get(1, "indent"); !width.is_nothing()) {
    style.indent = indentation(width).as_string();
    style.item_separator.pop_back();  // Its space would end a line.
  }
  if (const Value& separators = args.get(2, "separators"); !separators.is_nothing()) {
    style.item_separator = get_item(separators, integer(0)).as_string();
    style.key_separator = get_item(separators, integer(1)).as_string();
  }
  return to_json(self, style);
}

Value with_default(Self self, Args args) {
  const bool missing = args.get(1, "boolean").is_true() ? !self.is_true() : !self.is_defined();
  return missing ? args.get_or(0, "default_value", "") : self;
}

Value end_item(Self self, int64_t index) {
  return get_item(self.is_text() || self.is_list() ? self : Value::list(elements(self)), index);
}

const MethodTable kFilters = {
    {"abs", [](Self self, Args) { return apply(Operator::kMultiply, self, integer(self.as_real() < 0 ? -1 : 1)); }},
    {"attr", [](Self self, Args args) { return self.is_dict() ? Value() : get_attribute(self, args.get(0)); }},
    {"batch", batch},
    {"capitalize", to_case<Case::kCapitalized>},
    {"center",
     [](Self self, Args args) {
       return pad(to_text(self), args.get_or(0, "width", integer(80)).as_integer(), " ", Ends::kBoth);
     }},
    {"count", [](Self self, Args) { return Value(length(self)); }},
    {"d", with_default},
    {"default", with_default},
    {"dictsort",
     [](Self self, Args args) {
       const Value by = integer(equal(args.get(1, "by"), "value") ? 1 : 0);
       return sorted(with_keys(dict_items(self), by, args.get(0, "case_sensitive")), args.get(2, "reverse").is_true());
     }},
    {"e", escape_html},
    {"escape", escape_html},
    {"first", [](Self self, Args) { return end_item(self, 0); }},
    {"float", to_real},
    {"format",
     [](Self self, Args args) {
       const Value named = Value::dict();
       update_dict(named, args.after(args.positional.size()));
       return format_percent(to_text(self).as_text(),
                             named.is_true() ? named : Value::list(args.positional, Type::kTuple));
     }},
    {"from_json", [](Self self, Args) { return Value::parse_json(self.as_text()); }},
    {"groupby", group_by},
    {"indent", indent},
    {"int", to_integer},
    {"items",
     [](Self self, Args) {
       return Value::list(elements(self.is_defined() ? dict_items(self) : self), Type::kGenerator);
     }},
    {"join",
     [](Self self, Args args) {
       std::vector<Value> items = elements(self);
       for (Value& item : items) item = follow(item, args.get(1, "attribute"));
       return join(items, to_text(args.get(0, "d")).as_text());
     }},
    {"last", [](Self self, Args) { return end_item(self, -1); }},
    {"length", [](Self self, Args) { return Value(length(self)); }},
    {"list", [](Self self, Args) { return Value::list(elements(self)); }},
    {"lower", to_case<Case::kLower>},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace",
     [](Self self, Args args) {
       const Value& limit = args.get(2, "count");
       return replace(to_text(self).as_text(), to_text(args.get(0, "old")), to_text(args.get(1, "new")).as_text(),
                      limit.is_nothing() ? -1 : limit.as_integer());
     }},
    {"reverse",
     [](Self self, Args) {
       return get_slice(self.is_text() ? self : Value::list(elements(self), Type::kGenerator), {}, {}, integer(-1));
     }},
    {"round", round},
    {"safe", [](Self self, Args) { return to_text(self).marked_safe(); }},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"slice", slice_into_columns},
    {"sort",
     [](Self self, Args args) {
       return sorted(with_keys(self, args.get(2, "attribute"), args.get(1, "case_sensitive")),
                     args.get(0, "reverse").is_true());
     }},
    {"string", [](Self self, Args) { return to_text(self); }},
    {"sum",
     [](Self self, Args args) {
       Value sum = args.get_or(1, "start", integer(0));
       for (const Value& item : elements(self))
         sum = apply(Operator::kAdd, sum, follow(item, args.get(0, "attribute")));
       return sum;
     }},
    {"title", to_case<Case::kTitleOfWords>},
    {"tojson", dump_json_text},
    {"trim", [](Self self, Args args) { return strip(to_text(self), args.get(0, "chars"), Ends::kBoth); }},
    {"truncate", truncate},
    {"unique", unique},
    {"upper", to_case<Case::kUpper>},
    {"wordcount", count_words},
};

}  // namespace

Method find_filter(std::string_view name) { return find_in(kFilters, name); }

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Nesting nesting;
  const Method filter = find_filter(name);
  if (filter == nullptr) fail<UsageError>("there is no filter '{:.100}'", name);
  return filter(subject, arguments);
}

}  // namespace lockstep::jinja
