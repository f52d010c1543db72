#pragma once

#include <ctime>
#include <string_view>
#include <unordered_map>

#include "text/jinja/printing.h"
#include "text/jinja/value.h"

namespace lockstep::jinja {

// Methods, filters and tests all take a subject and further arguments.
using Self = const Value&;
using Args = const Arguments&;
using Method = Value (*)(Self subject, Args arguments);
using MethodTable = std::unordered_map<std::string_view, Method>;

// Each is null for a name that it does not know.
Method find_in(const MethodTable& table, std::string_view name);
Method find_method(const Value& owner, std::string_view name);
Method find_filter(std::string_view name);
Method find_test(std::string_view name);

// These throw for such a name.
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// Both a method and a filter.
template <Case kCase>
Value to_case(Self self, Args /*args*/) {
  return change_case(to_text(self).as_text(), kCase);
}

// A dict's (key, value) tuples.
Value dict_items(const Value& dict);
// What dict.update does.
void update_dict(const Value& dict, const Arguments& arguments);

// range, dict, namespace, cycler and joiner, and transformers' raise_exception and strftime_now.
void add_global_functions(Dict& scope, std::time_t now);

// The template called raise_exception.
class Refusal : public UsageError {
 public:
  using UsageError::UsageError;
};

}  // namespace lockstep::jinja
