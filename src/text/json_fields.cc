#include "text/json_fields.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {

const Json& json_field(const Json& object, const char* key) {
  static const Json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

bool json_flag(const Json& object, const char* key, bool otherwise) {
  const Json& value = json_field(object, key);
  if (!value.is_null() && !value.is_boolean()) fail("'{}' must be true or false", key);
  return value.is_null() ? otherwise : value.get<bool>();
}

std::string json_text(const Json& object, const char* key, const char* otherwise) {
  const Json& value = json_field(object, key);
  if (!value.is_null() && !value.is_string()) fail("'{}' must be a string", key);
  return value.is_null() ? otherwise : value.get_ref<const std::string&>();
}

bool is_listed(std::string_view key, std::string_view keys) { return std::ranges::count(split(keys, ' '), key) > 0; }

void refuse_unknown_key(std::string_view key) {
  fail("the tokenizer setting '{:.100}' is not known, and may change how text is read; if it does not, remove it", key);
}

void refuse_other_keys(const Json& object, std::string_view keys) {
  if (!object.is_object()) return;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_null() && !is_listed(key, keys)) refuse_unknown_key(key);
  }
}

}  // namespace lockstep
