#include "text/json_fields.h"

#include "base/error.h"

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

}  // namespace lockstep
