#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/json.h"
#include "generate/served_model.h"
#include "protocols/stamp.h"

namespace lockstep {

// The server's POST routes without a socket. A response is a function of the route, the body and the stamp,
// unless the context limits it.
class OfflineApi {
 public:
  struct Response {
    int status = 0;
    std::string body;                    // one line of JSON: the route's error object when `status` is not 200
    bool is_limited_by_context = false;  // it refused a prompt or cut a reply, so a larger one gives another response
  };
  using Callback = std::function<void(const Response&)>;

  explicit OfflineApi(const ServedModel& model);
  // Cancels the unfinished requests, whose callbacks are then never called.
  ~OfflineApi();

  // Renders and tokenizes on the calling thread, then returns. `done` is called once, on a thread of this object's,
  // for bad requests too. `stream` is ignored, and usage reports no cached tokens, since that count depends on timing.
  void submit(std::string_view path, const Json& body, const Stamp& stamp, Callback done);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
