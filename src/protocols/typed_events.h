#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "generate/task.h"
#include "protocols/json_writer.h"

namespace lockstep {

// A run of server-sent events, each an object whose `type` repeats the event's name.
class TypedEvents {
 public:
  // The caller writes the other fields. The next call closes whatever is open.
  JsonWriter& add(std::string_view type) {
    close();
    type_ = type;
    return json_.object().field("type", type);
  }

  std::string take() {
    close();
    return std::exchange(text_, {});
  }

 private:
  void close() {
    if (!type_.empty()) text_ += server_event(std::exchange(type_, {}), json_.finish());
  }

  std::string text_;
  std::string type_;
  JsonWriter json_;
};

}  // namespace lockstep
