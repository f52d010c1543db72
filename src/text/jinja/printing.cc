#include "text/jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "base/utf8.h"
#include "text/jinja/operators.h"

namespace lockstep::jinja {
namespace {

using Type = Value::Type;

std::string real_text(double value) {
  if (std::isnan(value)) return "nan";
  std::string text = fmt::format("{}", value);  // The shortest form, with an exponent where Python has one.
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

// `escape(c, out)` appends a character as it is to be written.
template <class Escape>
void print_quoted(const MarkedText& text, std::string_view quote, const Escape& escape, TextBuilder& out) {
  spend(text.size() / 4);
  out.append(quote);
  out.append(text.transform([&](std::string_view part) {
    std::string escaped;
    for (size_t position = 0; position < part.size();) {
      escape(next_code_point(part, position), escaped);
      if (position % 4096 < 4) check_room(escaped.size());
    }
    return escaped;
  }));
  out.append(quote);
}

void print_python_string(const MarkedText& text, TextBuilder& out) {
  const auto has = [&](char c) { return text.str().find(c) != std::string::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  const auto escape = [&](char32_t c, std::string& escaped) {
    const auto code = static_cast<uint32_t>(c);
    if (c == '\n' || c == '\r' || c == '\t') {
      escaped += c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t";
    } else if (!is_printable(c)) {
      escaped += c < 0x100     ? fmt::format("\\x{:02x}", code)
                 : c < 0x10000 ? fmt::format("\\u{:04x}", code)
                               : fmt::format("\\U{:08x}", code);
    } else {
      if (c == '\\' || c == static_cast<char32_t>(quote[0])) escaped += '\\';
      append_utf8(escaped, c);
    }
  };
  print_quoted(text, quote, escape, out);
}

void print_repr(const Value& value, TextBuilder& out) {
  if (value.is_text()) return print_python_string(value.as_text(), out);
  if (!value.is_defined()) return out.append("Undefined");
  print(value, out);
}

void print_container(const Value& value, TextBuilder& out) {
  const Nesting nesting;
  const bool is_tuple = value.type() == Type::kTuple;
  const std::string_view brackets = is_tuple ? "()" : value.is_list() ? "[]" : "{}";
  const std::vector<Value>& items = value.is_list() ? value.as_list().items() : value.as_dict().values();
  out.append(brackets.substr(0, 1));
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out.append(", ");
    if (!value.is_list()) {
      print_repr(value.as_dict().keys()[i], out);
      out.append(": ");
    }
    print_repr(items[i], out);
  }
  if (is_tuple && items.size() == 1) out.append(",");
  out.append(brackets.substr(1));
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value, size_t depth) {
    const Nesting nesting;
    if (value.is_text()) return write_string(value.as_text());
    if (value.is_list() || value.is_dict()) return write_container(value, depth);
    if (value.type() == Type::kNone) return out.append("null");
    if (value.type() == Type::kBool) return out.append(value.is_true() ? "true" : "false");
    if (!value.is_number()) value.refuse("a value that JSON can hold");
    if (std::isfinite(value.as_real())) return print(value, out);
    out.append(std::isnan(value.as_real()) ? "NaN" : value.as_real() < 0 ? "-Infinity" : "Infinity");
  }

  TextBuilder out;

 private:
  void write_string(const MarkedText& text) {
    const auto escape = [this](char32_t c, std::string& escaped) {
      const auto code = static_cast<uint32_t>(c);
      if (const size_t index = std::u32string_view(U"\"\\\b\f\n\r\t").find(c); index != std::string::npos) {
        escaped += {'\\', "\"\\bfnrt"[index]};
      } else if (c >= 0x20 && (c < 0x7F || !style_.ascii_only)) {
        append_utf8(escaped, c);
      } else if (c < 0x10000) {
        escaped += fmt::format("\\u{:04x}", code);
      } else {
        escaped += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10U), 0xDC00 + (code & 0x3FFU));
      }
    };
    print_quoted(text, "\"", escape, out);
  }

  void break_line(size_t depth) {
    if (!style_.indent) return;
    out.append("\n");
    for (size_t i = 0; i < depth; ++i) out.append(*style_.indent);
  }

  void write_container(const Value& value, size_t depth) {
    const Dict* dict = value.is_dict() ? &value.as_dict() : nullptr;
    const std::vector<Value>& items = dict != nullptr ? dict->values() : value.as_list().items();
    std::vector<size_t> order(items.size());
    std::iota(order.begin(), order.end(), 0);
    if (dict != nullptr && style_.sort_keys) {
      std::stable_sort(order.begin(), order.end(),
                       [&](auto a, auto b) { return less(dict->keys()[a], dict->keys()[b]); });
    }
    out.append(dict != nullptr ? "{" : "[");
    for (const size_t i : order) {
      if (i != order.front()) out.append(style_.item_separator);
      break_line(depth + 1);
      if (dict != nullptr) {
        write_string((dict->keys()[i].is_text() ? dict->keys()[i] : to_json(dict->keys()[i])).as_text());
        out.append(style_.key_separator);
      }
      write(items[i], depth + 1);
    }
    if (!items.empty()) break_line(depth);
    out.append(dict != nullptr ? "}" : "]");
  }

  const JsonStyle& style_;
};

int read_count(std::string_view& text) {
  unsigned count = 0;
  text.remove_prefix(static_cast<size_t>(std::from_chars(text.begin(), text.end(), count).ptr - text.begin()));
  if (count > 1000) fail<UsageError>("a format asks for more than 1000 characters");
  return static_cast<int>(count);
}

// `spec` is [<>^][0][width][.precision][type], the part of the two format languages that templates use.
void print_formatted(const Value& value, std::string_view spec, Ends padded, TextBuilder& out) {
  if (!spec.empty() && std::string_view("<->^").find(spec[0]) != std::string_view::npos) {
    padded = spec[0] == '^' ? Ends::kBoth : spec[0] == '>' ? Ends::kLeft : Ends::kRight;
    spec.remove_prefix(1);
  }
  const bool zeros = spec.starts_with('0');
  const int width = read_count(spec);
  std::optional<int> precision;
  if (spec.starts_with('.')) precision = read_count(spec = spec.substr(1));
  TextBuilder field;
  if (spec.empty() || spec == "s") {
    field.append(get_slice(to_text(value), {}, precision ? Value(int64_t{*precision}) : Value(), {}).as_text());
  } else if (spec == "r") {
    print_repr(value, field);
  } else if (spec == "d" || spec == "i") {
    field.append(value.is_integral() ? std::to_string(value.as_integer())
                                     : fmt::format("{:.0f}", std::trunc(value.as_real())));
  } else if (spec == "x") {
    field.append(fmt::format("{:x}", value.as_integer()));
  } else if (spec == "f") {
    field.append(fmt::format("{:.{}f}", value.as_real(), precision.value_or(6)));
  } else {
    fail<UsageError>("the format '{:.20}' is not supported", spec);
  }
  out.append(pad(field.take(), width, zeros ? "0" : " ", padded).as_text());
}

}  // namespace

void print(const Value& value, TextBuilder& out) {
  switch (value.type()) {
    case Type::kUndefined:
      return;
    case Type::kNone:
      return out.append("None");
    case Type::kBool:
      return out.append(value.is_true() ? "True" : "False");
    case Type::kInteger:
      return out.append(std::to_string(value.as_integer()));
    case Type::kReal:
      return out.append(real_text(value.as_real()));
    case Type::kText:
      return out.append(value.as_text());
    case Type::kObject:
      return out.append("<function>");
    default:
      return print_container(value, out);
  }
}

Value to_text(const Value& value) {
  if (value.is_text()) return value;
  TextBuilder text;
  print(value, text);
  return text.take();
}

Value to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return writer.out.take();
}

Value format_percent(const MarkedText& pattern, const Value& values) {
  const std::string_view text = pattern.str();
  const std::vector<Value> items = values.type() == Type::kTuple ? elements(values) : std::vector{values};
  TextBuilder out;
  size_t position = 0;
  size_t used = 0;
  for (size_t start = 0; (start = find(text, "%", position)) != std::string_view::npos;) {
    out.append(pattern, position, start++);
    Value value;
    if (text.substr(start).starts_with('(')) {
      const size_t close = std::min(find(text, ")", start), text.size() - 1);
      value = get_item(values, std::string(text.substr(start + 1, close - start - 1)));
      start = close + 1;
    }
    const size_t type = text.find_first_not_of("-.0123456789", start);
    if (type == std::string_view::npos) fail<UsageError>("a format ends inside a field");
    position = type + 1;
    if (text[type] == '%') {
      out.append("%");
      continue;
    }
    if (!value.is_defined() && used == items.size()) fail<UsageError>("a format has more fields than values");
    print_formatted(value.is_defined() ? value : items[used++], text.substr(start, position - start), Ends::kLeft, out);
  }
  out.append(pattern, position, text.size());
  return out.take();
}

Value format_braces(const MarkedText& pattern, const Arguments& arguments) {
  const std::string_view text = pattern.str();
  spend(text.size() / 4);
  TextBuilder out;
  size_t position = 0;
  size_t next_index = 0;
  for (size_t open = 0; (open = text.find_first_of("{}", position)) != std::string_view::npos;) {
    const bool doubled = open + 1 < text.size() && text[open + 1] == text[open];
    out.append(pattern, position, open + static_cast<size_t>(doubled));
    const size_t close = doubled ? open + 1 : text.find('}', open);
    if (close == open || close == std::string_view::npos) fail<UsageError>("a format has a brace without a partner");
    position = close + 1;
    if (doubled) continue;
    const std::string_view field = text.substr(open + 1, close - open - 1);
    const std::string_view name = field.substr(0, field.find_first_of(":!"));
    size_t index = name.empty() ? next_index++ : SIZE_MAX;
    std::from_chars(name.begin(), name.end(), index);
    const Value& value = arguments.get(index, name);
    print_formatted(value, field.substr(std::min(name.size() + 1, field.size())),
                    value.is_number() ? Ends::kLeft : Ends::kRight, out);
  }
  out.append(pattern, position, text.size());
  return out.take();
}

}  // namespace lockstep::jinja
