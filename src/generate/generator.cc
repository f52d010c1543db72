#include <utility>

// After <utility>, which Boost 1.74 uses without including.
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "generate/active_requests.h"
#include "generate/generation.h"

namespace lockstep {

struct Generator::State {
  const ServedModel& model;
  ActiveRequests active;
  boost::asio::thread_pool thread{1};
};

Generator::Generator(const ServedModel& model) : state_(new State{.model = model}) {}
Generator::~Generator() { state_->active.close(); }

Canceller Generator::start(PreparedRequest request, std::shared_ptr<Listener> listener) {
  // The entry lives as long as the request can post.
  const auto entry = std::make_shared<ActiveRequests::Entry>(state_->active);
  const auto post = [entry, &thread = state_->thread](std::function<void()> task) {
    boost::asio::post(thread, std::move(task));
  };
  Canceller cancel = generate(state_->model, std::move(request), std::move(listener), post);
  entry->cancel_on_close(cancel);
  return cancel;
}

}  // namespace lockstep
