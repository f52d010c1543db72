#include <algorithm>

#include "base/utf8.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lockstep::jinja {
namespace {

using Type = Value::Type;

constexpr size_t kNowhere = std::string_view::npos;
const Value kNoLimit = int64_t{-1};

// The part of the text that optional start and end arguments select.
Value window(Self text, Args args) {
  return args.positional.size() < 2 ? text : get_slice(text, args.get(1), args.get(2), {});
}

template <bool kAtEnd>
Value has_affix(Self self, Args args) {
  const Value part = window(self, args);
  for (const Value& affix : args.get(0).is_list() ? elements(args.get(0)) : std::vector{args.get(0)}) {
    spend_on_bytes(affix.as_text().size());
    if (kAtEnd ? part.as_string().ends_with(affix.as_string()) : part.as_string().starts_with(affix.as_string())) {
      return true;
    }
  }
  return false;
}

template <bool kAtEnd>
Value remove_affix(Self self, Args args) {
  const size_t size = args.get(0).as_text().size();
  if (!has_affix<kAtEnd>(self, args).is_true()) return self;
  return self.as_text().slice(kAtEnd ? 0 : size, self.as_text().size() - (kAtEnd ? size : 0));
}

template <bool kLast>
size_t locate(Self text, Self part) {
  return kLast ? find_last(text.as_string(), part.as_string()) : find(text.as_string(), part.as_string());
}

template <bool kLast, bool kMustExist>
Value find_text(Self self, Args args) {
  const Value part = window(self, args);
  const size_t position = locate<kLast>(part, args.get(0));
  if (position == kNowhere && kMustExist) fail<UsageError>("the substring is not found");
  if (position == kNowhere) return int64_t{-1};
  const size_t skipped = args.get(1).is_nothing() ? 0 : length(get_slice(self, {}, args.get(1), {}));
  return skipped + length(part.as_text().slice(0, position));
}

template <bool kLast>
Value partition(Self self, Args args) {
  const MarkedText& text = self.as_text();
  const size_t found = locate<kLast>(self, args.get(0));
  const size_t begin = found != kNowhere ? found : kLast ? 0 : text.size();
  const size_t end = found != kNowhere ? found + args.get(0).as_text().size() : begin;
  return Value::list({text.slice(0, begin), text.slice(begin, end), text.slice(end, text.size())}, Type::kTuple);
}

Value split_from_left(Self self, Args args) {
  return Value::list(split(self.as_text(), args.get(0, "sep"), args.get_or(1, "maxsplit", kNoLimit).as_integer()));
}

Value split_from_right(Self self, Args args) {
  const Value& separator = args.get(0, "sep");
  const int64_t limit = args.get_or(1, "maxsplit", kNoLimit).as_integer();
  std::vector<Value> parts = split(self.as_text(), separator, -1);
  if (limit < 0 || static_cast<size_t>(limit) + 1 >= parts.size()) return Value::list(std::move(parts));
  parts.erase(parts.begin(), parts.end() - limit);
  size_t end = self.as_text().size();
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    end = separator.is_text() ? end - part->as_text().size() - separator.as_text().size()
                              : find_last(std::string_view(self.as_string()).substr(0, end), part->as_string());
  }
  const Value head = self.as_text().slice(0, end);
  parts.insert(parts.begin(), separator.is_text() ? head : strip(head, {}, Ends::kRight));
  return Value::list(std::move(parts));
}

// Whether some character is `kWanted` and all are `kAllowed`.
template <bool (*kWanted)(char32_t), bool (*kAllowed)(char32_t) = kWanted>
Value consists_of(Self self, Args /*args*/) {
  const std::string_view text = self.as_string();
  bool found = false;
  for (size_t position = 0; position < text.size(); spend(1)) {
    const char32_t c = next_code_point(text, position);
    if (!kAllowed(c)) return false;
    found = found || kWanted(c);
  }
  return found;
}

bool is_not_upper(char32_t c) { return !is_upper(c); }
bool is_not_lower(char32_t c) { return !is_lower(c); }
bool is_alphanumeric(char32_t c) { return is_letter(c) || is_digit(c); }

template <Ends kEnds>
Value strip_ends(Self self, Args args) {
  return strip(self, args.get(0), kEnds);
}

template <Ends kEnds>
Value pad_ends(Self self, Args args) {
  return pad(self, args.get(0).as_integer(), args.get_or(1, "", " "), kEnds);
}

const MethodTable kTextMethods = {
    {"strip", strip_ends<Ends::kBoth>},
    {"lstrip", strip_ends<Ends::kLeft>},
    {"rstrip", strip_ends<Ends::kRight>},
    {"center", pad_ends<Ends::kBoth>},
    {"ljust", pad_ends<Ends::kRight>},
    {"rjust", pad_ends<Ends::kLeft>},
    {"zfill", [](Self self, Args args) { return pad(self, args.get(0).as_integer(), "0", Ends::kLeft); }},
    {"lower", to_case<Case::kLower>},
    {"upper", to_case<Case::kUpper>},
    {"title", to_case<Case::kTitleOfLetters>},
    {"capitalize", to_case<Case::kCapitalized>},
    {"startswith", has_affix<false>},
    {"endswith", has_affix<true>},
    {"removeprefix", remove_affix<false>},
    {"removesuffix", remove_affix<true>},
    {"find", find_text<false, false>},
    {"rfind", find_text<true, false>},
    {"index", find_text<false, true>},
    {"rindex", find_text<true, true>},
    {"partition", partition<false>},
    {"rpartition", partition<true>},
    {"split", split_from_left},
    {"rsplit", split_from_right},
    {"splitlines",
     [](Self self, Args args) { return Value::list(split_lines(self.as_text(), args.get(0, "keepends").is_true())); }},
    {"count",
     [](Self self, Args args) { return Value(split(window(self, args).as_text(), args.get(0), -1).size() - 1); }},
    {"join", [](Self self, Args args) { return join(elements(args.get(0)), self.as_text()); }},
    {"format", [](Self self, Args args) { return format_braces(self.as_text(), args); }},
    {"replace",
     [](Self self, Args args) {
       return replace(self.as_text(), args.get(0), args.get(1).as_text(),
                      args.get_or(2, "count", kNoLimit).as_integer());
     }},
    {"isdigit", consists_of<is_digit>},
    {"isnumeric", consists_of<is_digit>},
    {"isalpha", consists_of<is_letter>},
    {"isalnum", consists_of<is_alphanumeric>},
    {"isspace", consists_of<is_python_space>},
    {"islower", consists_of<is_lower, is_not_upper>},
    {"isupper", consists_of<is_upper, is_not_lower>},
};

Value insert_item(Self list, size_t index, Self item) {
  CycleBreaker::note(list, item);
  list.as_list().insert(index, item);
  return Value::none();
}

int64_t from_either_end(Self list, int64_t index) {
  return index < 0 ? index + static_cast<int64_t>(length(list)) : index;
}

Value index_of_item(Self self, Args args) {
  for (size_t i = 0; i < length(self); ++i) {
    if (equal(self.as_list()[i], args.get(0))) return i;
  }
  fail<UsageError>("the item is not in the list");
}

// transformers refuses the methods that change a list or a dict, but templates written for other engines use them.
const MethodTable kListMethods = {
    {"index", index_of_item},
    {"count",
     [](Self self, Args args) {
       const std::vector<Value>& items = self.as_list().items();
       return Value(std::count_if(items.begin(), items.end(), [&](Self item) { return equal(item, args.get(0)); }));
     }},
    {"copy", [](Self self, Args) { return Value::list(elements(self)); }},
    {"append", [](Self self, Args args) { return insert_item(self, length(self), args.get(0)); }},
    {"extend",
     [](Self self, Args args) {
       for (const Value& item : elements(args.get(0))) insert_item(self, length(self), item);
       return Value::none();
     }},
    {"insert",
     [](Self self, Args args) {
       const int64_t index = std::max<int64_t>(0, from_either_end(self, args.get(0).as_integer()));
       return insert_item(self, std::min(static_cast<size_t>(index), length(self)), args.get(1));
     }},
    {"pop",
     [](Self self, Args args) {
       const auto index = static_cast<size_t>(from_either_end(self, args.get_or(0, "", kNoLimit).as_integer()));
       if (index >= length(self)) fail<UsageError>("cannot pop beyond the list's end");
       return self.as_list().remove(index);
     }},
};

Value look_up(Self self, Args args) {
  if (const Value* found = self.as_dict().find(args.get(0))) return *found;
  return args.positional.size() > 1 ? args.get(1) : Value::none();
}

void set_entry(Self dict, Self key, Self value) {
  CycleBreaker::note(dict, key);
  CycleBreaker::note(dict, value);
  dict.as_dict().set(key, value);
}

const MethodTable kDictMethods = {
    {"get", look_up},
    {"items", [](Self self, Args) { return dict_items(self); }},
    {"keys", [](Self self, Args) { return Value::list(self.as_dict().keys()); }},
    {"values", [](Self self, Args) { return Value::list(self.as_dict().values()); }},
    {"copy",
     [](Self self, Args) {
       Value copy = Value::dict();
       update_dict(copy, {{self}});
       return copy;
     }},
    {"update",
     [](Self self, Args args) {
       CycleBreaker::note(self, self);
       update_dict(self, args);
       return Value::none();
     }},
    {"setdefault",
     [](Self self, Args args) {
       Value value = look_up(self, args);
       set_entry(self, args.get(0), value);
       return value;
     }},
    {"pop",
     [](Self self, Args args) {
       Value value = look_up(self, args);
       self.as_dict().remove(args.get(0));
       return value;
     }},
};

}  // namespace

Method find_in(const MethodTable& table, std::string_view name) {
  const auto found = table.find(name.substr(0, 32));  // no entry is that long, and hashing the rest would take time
  return found == table.end() ? nullptr : found->second;
}

Method find_method(const Value& owner, std::string_view name) {
  if (!owner.is_text() && !owner.is_list() && !owner.is_dict()) return nullptr;
  return find_in(owner.is_text() ? kTextMethods : owner.is_list() ? kListMethods : kDictMethods, name);
}

Value dict_items(const Value& dict) {
  std::vector<Value> items;
  for (size_t i = 0; i < dict.as_dict().size(); ++i) {
    items.push_back(Value::list({dict.as_dict().keys()[i], dict.as_dict().values()[i]}, Type::kTuple));
  }
  return Value::list(std::move(items));
}

void update_dict(const Value& dict, const Arguments& arguments) {
  const Value& source = arguments.get(0);
  for (const Value& pair : elements(source.is_dict() ? dict_items(source) : source)) {
    if (pair.as_list().size() != 2) fail<UsageError>("a mapping is made of pairs");
    dict.as_dict().set(pair.as_list()[0], pair.as_list()[1]);
  }
  for (const auto& [name, value] : arguments.named) dict.as_dict().set(name, value);
}

}  // namespace lockstep::jinja
