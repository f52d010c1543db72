#include "text/grammar/matcher/parser.h"

#include <algorithm>
#include <array>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/error.h"

namespace lockstep::grammar {

// Those of one call, and of the calls made at the same place that led to it. Their own `callers` may be null, which
// then means this list: that is how left recursion is held without a cycle.
struct Callers {
  struct Caller {
    uint64_t awaits;
    Item item;
  };

  std::vector<Caller> list;  // empty for the root
  uint64_t hash = 1;
  int depth = 0;
};

namespace {

class Closure final : public Moves {
 public:
  ParserState run(std::vector<Item> items) && {
    for (Item& item : items) add(std::move(item));
    while (!pending_.empty()) {
      current_ = std::move(pending_.back());
      pending_.pop_back();
      current_.frame.rule->expand(current_.frame, *this);
    }
    for (Item& item : state_.items) {
      if (!item.callers) item.callers = callers_of(item.call);
    }
    return std::move(state_);
  }

 private:
  struct Call {
    std::pmr::vector<Item> callers;
    bool has_ended = false;
    std::shared_ptr<const Callers> sealed;
    uint64_t sealed_for = 0;
  };

  void wait() override { state_.items.push_back(current_); }
  void go(Frame frame) override { add({std::move(frame), current_.call, current_.callers}); }

  void call(Frame callee, Frame afterwards) override {
    const uint64_t hash = callee.hash();
    Call& made = calls_.try_emplace(hash, Call{std::pmr::vector<Item>(&memory_)}).first->second;
    count_work(1);
    made.callers.push_back({std::move(afterwards), current_.call, current_.callers});
    if (made.has_ended) resume(made.callers.back(), nullptr, {});
    add({std::move(callee), hash});
  }

  void finish(const Result& result) override {
    if (!current_.callers) {
      Call& made = calls_.at(current_.call);
      made.has_ended = true;
      for (const Item& caller : made.callers) resume(caller, nullptr, result);
      return;
    }
    state_.is_complete |= current_.callers->list.empty();
    count_work(current_.callers->list.size() / 16);
    for (const auto& [awaits, caller] : current_.callers->list) {
      if (awaits == current_.call) resume(caller, current_.callers, result);
    }
  }

  void resume(Item caller, const std::shared_ptr<const Callers>& found_in, const Result& result) {
    if (!caller.callers) caller.callers = found_in;
    caller.frame.rule->resume(caller.frame, result);
    add(std::move(caller));
  }

  void add(Item item) {
    count_work(1);
    if (visited_.insert(item.hash()).second) pending_.push_back(std::move(item));
  }

  void count_work(size_t items) {
    if ((work_ += items) > kMostItems)
      fail<UsageError>("the grammar reads the reply in more than {} ways at once", kMostItems);
  }

  std::shared_ptr<const Callers> callers_of(uint64_t call) {
    Call& made = calls_.at(call);
    if (made.sealed) return made.sealed;
    auto callers = std::make_shared<Callers>();
    std::pmr::vector<uint64_t> reached({call}, &memory_);
    while (!reached.empty()) {
      const uint64_t awaited = reached.back();
      reached.pop_back();
      Call& each = calls_.at(awaited);
      if (std::exchange(each.sealed_for, call) == call) continue;
      count_work(each.callers.size());
      for (const Item& caller : each.callers) {
        callers->list.push_back({awaited, caller});
        callers->hash += mix(awaited, caller.hash());
        callers->depth = std::max(callers->depth, caller.callers ? caller.callers->depth + 1 : 1);
        if (!caller.callers) reached.push_back(caller.call);
      }
    }
    if (callers->depth > kMostNesting) fail<UsageError>("the reply nests more than {} levels deep", kMostNesting);
    return made.sealed = std::move(callers);
  }

  std::array<std::byte, 8192> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::unordered_set<uint64_t> visited_{29, &memory_};
  std::pmr::unordered_map<uint64_t, Call> calls_{&memory_};
  std::pmr::vector<Item> pending_{&memory_};
  Item current_;
  ParserState state_;
  size_t work_ = 0;
};

}  // namespace

uint64_t Item::hash() const { return mix(frame.hash() + call, callers ? callers->hash : 0); }

uint64_t ParserState::hash() const {
  uint64_t sum = is_complete ? 1 : 0;
  for (const Item& item : items) sum += item.hash();
  return sum;
}

ParserState first_state(const Rule& root) { return follow_moves({{{&root}, 0, std::make_shared<const Callers>()}}); }

std::vector<Item> take_byte(const ParserState& state, uint8_t byte) {
  std::vector<Item> moved;
  for (const Item& item : state.items) {
    Frame frame = item.frame;
    if (frame.rule->step(frame, byte)) moved.push_back({std::move(frame), item.call, item.callers});
  }
  return moved;
}

ParserState follow_moves(std::vector<Item> items) {
  Closure closure;
  return std::move(closure).run(std::move(items));
}

ParserState after_text(ParserState state, std::string_view bytes) {
  for (const char byte : bytes) {
    if (state.is_dead()) break;
    state = follow_moves(take_byte(state, byte));
  }
  return state;
}

}  // namespace lockstep::grammar
