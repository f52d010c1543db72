#pragma once

#include <ctime>
#include <functional>
#include <memory>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::jinja {

struct Program;

inline constexpr size_t kMaxTemplateBytes = 1 << 20;

// A Jinja template, set up as transformers sets up chat templates. Immutable and safe to share between threads.
class Template {
 public:
  // Throws an Error that gives the line.
  explicit Template(std::string_view source);

  // `bind` sets the variables; what it makes counts against the limits and lasts for this render alone.
  // Throws a UsageError, which is a Refusal if the template raised it and a LimitError for a limit.
  MarkedText render(const std::function<void(Dict& variables)>& bind, std::time_t now, const Limits& limits = {}) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace lockstep::jinja
