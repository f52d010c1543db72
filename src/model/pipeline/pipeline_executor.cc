#include "model/pipeline/pipeline_executor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <exception>
#include <future>
#include <semaphore>
#include <utility>

#include "model/pipeline/micro_batches.h"
#include "model/pipeline/stage_thread.h"
#include "model/programs.h"
#include "model/vision/image_encoder.h"

namespace lockstep {
namespace {

// What only the last stage reads. The others run a step without it.
void swap_outputs(Step& step, Step& aside) {
  std::swap(step.outputs, aside.outputs);
  std::swap(step.edits, aside.edits);
  std::swap(step.masks, aside.masks);
  std::swap(step.hidden_rows, aside.hidden_rows);
  std::swap(step.count_updates, aside.count_updates);
  std::swap(step.counted_tokens, aside.counted_tokens);
}

// Grows to the largest micro-batch so far.
struct Staging {
  std::unique_ptr<StagedRows> rows;
  int capacity = 0;

  void reserve(StageExecutor& stage, int count) {
    constexpr int kLeastRows = 64;
    if (count <= capacity) return;
    const int wanted = std::max(kLeastRows, static_cast<int>(std::bit_ceil(static_cast<unsigned>(count))));
    const int larger = std::max(count, std::min(wanted, stage.facts().max_step_rows));
    rows = stage.transfer().make_staging(stage.rows().leaving, larger);
    capacity = larger;
  }
};

// One launch. Each micro-batch belongs to the stage that has it in hand, and to nobody once the last has ended it.
struct Flight {
  struct Passage {
    Passage() : result(promise.get_future()) {}

    std::promise<StepResult> promise;
    std::shared_future<StepResult> result;
  };
  struct Part {
    Step aside;
    std::deque<Passage> passages;  // through each stage that it visits
  };

  Program program = Program::kTrunk;
  int rows = 0;
  bool keeps_experts = false;
  std::vector<MicroBatch> batches;
  std::vector<Part> parts;
  std::vector<std::pair<int, int>> outputs;  // each one's micro-batch, and its number there

  // Waits for just the micro-batch that draws it.
  TokenId drawn(int output) const {
    if (output >= std::ssize(outputs)) fail("the previous step had no output {}", output);
    const auto [part, own] = outputs[output];
    return parts[part].passages.back().result.get().samples[own].drawn.token;
  }
};

// A stage with its thread, and the host memory through which its rows go to the next.
struct Station {
  static constexpr int kBuffers = 2;

  explicit Station(std::unique_ptr<StageExecutor> stage) : stage(std::move(stage)) {}

  std::unique_ptr<StageExecutor> stage;
  std::exception_ptr failed_copy;
  // The next stage takes the buffers in the order in which this one fills them.
  std::array<Staging, kBuffers> buffers;
  std::counting_semaphore<kBuffers> empty_buffers{kBuffers};
  int64_t filled = 0;
  int64_t taken = 0;
  StageThread thread;
};

class Pipeline final : public PipelineExecutor, private ImageEncoder {
 public:
  Pipeline(std::vector<std::unique_ptr<StageExecutor>> stages, int micro_batch_rows)
      : facts_(stages.back()->facts()), micro_batch_rows_(micro_batch_rows) {
    facts_.routing = {};
    facts_.page_bytes = facts_.slot_bytes = 0;
    facts_.cache_layout.clear();
    for (auto& stage : stages) add_facts(stations_.emplace_back(std::move(stage)).stage->facts());
  }
  ~Pipeline() override { drain(); }

  const ExecutorFacts& facts() const override { return facts_; }
  int64_t cut_steps() const override { return cut_steps_; }
  std::vector<float> pool(std::span<const float> hidden) const override { return stations_.back().stage->pool(hidden); }

  void launch(Program program, const Step& step) override {
    if (flights_.size() == 2) fail("a third step was launched before the first was collected");
    const bool has_layers = program == Program::kTrunk || program == Program::kTrunkLayers;
    // The outputs of kTrunkLayers come after all of its micro-batches, so the next step cannot follow it closely.
    const bool overlaps = program == Program::kTrunk && !flights_.empty();
    const int count = has_layers ? count_micro_batches(step, stages(), micro_batch_rows_, overlaps) : 1;
    const int first_stage = has_layers ? 0 : stages() - 1;
    const std::shared_ptr<Flight> flight = plan_flight(program, step, count, stages() - first_stage);
    for (int part = 0; part < std::ssize(flight->parts); ++part) {
      for (int stage = first_stage; stage < stages(); ++stage) {
        stations_[stage].thread.post([this, flight, previous = latest_, part, stage, visit = stage - first_stage] {
          std::promise<StepResult>& promise = flight->parts[part].passages[visit].promise;
          try {
            promise.set_value(run(*flight, *previous, part, stage, visit));
          } catch (...) {
            promise.set_exception(std::current_exception());
          }
        });
      }
    }
    cut_steps_ += flight->parts.size() > 1 ? 1 : 0;
    flights_.push_back(flight);
    latest_ = flight;
  }

  StepResult collect() override {
    if (flights_.empty()) fail("there is no step to collect");
    const std::shared_ptr<Flight> flight = std::move(flights_.front());
    flights_.pop_front();
    flight->parts.back().passages.back().result.wait();
    std::vector<const StepResult*> results;
    for (const Flight::Part& part : flight->parts) results.push_back(&part.passages.back().result.get());
    StepResult whole = join_outputs(flight->batches, results);
    if (flight->keeps_experts) whole.routed_experts = join_routed_experts(*flight);
    return whole;
  }

  void copy_page(int from, int to) override {
    post_copy([=](StageExecutor& stage) { stage.copy_page(from, to); });
  }
  void copy_slot(int from, int to) override {
    post_copy([=](StageExecutor& stage) { stage.copy_slot(from, to); });
  }
  void read_cache(CacheUnit unit, int index, std::span<uint8_t> to) override {
    for_each_piece(unit, to, [&](StageExecutor& stage, auto piece) { stage.read_cache(unit, index, piece); });
  }
  void write_cache(CacheUnit unit, int index, std::span<const uint8_t> from) override {
    for_each_piece(unit, from, [&](StageExecutor& stage, auto piece) { stage.write_cache(unit, index, piece); });
  }
  std::shared_ptr<uint8_t> staging_memory(int64_t bytes) override {
    std::shared_ptr<uint8_t> memory;
    for_each_stage([&](StageExecutor& stage) {
      if (!memory) memory = stage.staging_memory(bytes);
    });
    return memory;
  }

  void allow_replay(bool allowed) override {
    for_each_stage([&](StageExecutor& stage) { stage.allow_replay(allowed); });
  }
  void load_adapter(int slot, const Adapter& adapter) override {
    for_each_stage([&](StageExecutor& stage) { stage.load_adapter(slot, adapter); });
  }
  void refill(const ModelWeights& weights, const std::set<int>& layers) override {
    for_each_stage([&](StageExecutor& stage) { stage.refill(weights, layers); });
  }
  std::vector<Holdings> holdings() override {
    std::vector<Holdings> all;
    for_each_stage([&](StageExecutor& stage) { all.push_back(stage.holdings().front()); });
    return all;
  }

  ImageEncoder* image_encoder() override { return facts_.sees_images ? this : nullptr; }

 private:
  // The tower is on the first device, whose thread may still have copies to make.
  double encode(const Image& picture, double rows, PictureEncoding& encoding) override {
    drain();
    return stations_.front().stage->image_encoder()->encode(picture, rows, encoding);
  }

  int stages() const { return static_cast<int>(stations_.size()); }

  void add_facts(const ExecutorFacts& stage) {
    facts_.has_pages |= stage.has_pages;
    facts_.has_slots |= stage.has_slots;
    facts_.page_bytes += stage.page_bytes;
    facts_.slot_bytes += stage.slot_bytes;
    if (!stage.cache_layout.empty()) {
      facts_.cache_layout += fmt::format("[{} {} {}]", stage.cache_layout, stage.page_bytes, stage.slot_bytes);
    }
    if (stage.routing.expert_layers.empty()) return;
    const std::vector<int> earlier = std::exchange(facts_.routing, stage.routing).expert_layers;
    facts_.routing.expert_layers.insert(facts_.routing.expert_layers.begin(), earlier.begin(), earlier.end());
  }

  std::shared_ptr<Flight> plan_flight(Program program, const Step& step, int count, int visits) const {
    auto flight = std::make_shared<Flight>(Flight{.program = program,
                                                  .rows = static_cast<int>(step.tokens.size()),
                                                  .keeps_experts = step.routed_experts > 0 && visits > 1,
                                                  .batches = cut_step(step, count, micro_batch_rows_)});
    flight->parts = std::vector<Flight::Part>(flight->batches.size());
    flight->outputs.resize(step.outputs.size());
    for (int part = 0; part < std::ssize(flight->parts); ++part) {
      MicroBatch& batch = flight->batches[part];
      for (int own = 0; own < std::ssize(batch.outputs); ++own) flight->outputs[batch.outputs[own]] = {part, own};
      flight->parts[part].passages.resize(visits);
      swap_outputs(batch.step, flight->parts[part].aside);
    }
    return flight;
  }

  // ---- On the stages' threads ----

  StepResult run(Flight& flight, const Flight& previous, int part, int stage, int visit) {
    Station& station = stations_[stage];
    StageExecutor& executor = *station.stage;
    Step& step = flight.batches[part].step;
    if (visit > 0) {
      flight.parts[part].passages[visit - 1].result.get();
      receive(stations_[stage - 1], executor, step);
    } else {
      fill_in_drawn(step.tokens, previous);
    }
    if (station.failed_copy) std::rethrow_exception(std::exchange(station.failed_copy, nullptr));
    if (flight.keeps_experts) step.routed_experts = executor.facts().routing.computed_width();
    if (stage + 1 < stages()) {
      executor.launch(Program::kTrunkLayers, step);
      StepResult result = executor.collect();
      send(station, step);
      return result;
    }
    swap_outputs(step, flight.parts[part].aside);
    fill_in_drawn(step.counted_tokens, previous);
    const int gathered = part == 0 ? std::exchange(gathered_rows_, 0) : 0;
    if (visit == 0 && gathered > 0) executor.transfer().copy_in(*gathered_.rows, gathered, executor.rows().leaving);
    executor.launch(flight.program, step);
    StepResult result = executor.collect();
    gather(flight, flight.batches[part]);
    return result;
  }

  // Logits that are not numbers may give a token outside the vocabulary. The engine discards what follows it.
  void fill_in_drawn(std::vector<TokenId>& tokens, const Flight& previous) const {
    for (TokenId& token : tokens) {
      if (token < 0) token = std::clamp(previous.drawn(drawn_token(token)), 0, facts_.vocabulary - 1);
    }
  }

  static void send(Station& from, const Step& step) {
    const auto rows = static_cast<int>(step.tokens.size());
    from.empty_buffers.acquire();
    try {
      Staging& buffer = from.buffers.at(from.filled % Station::kBuffers);
      buffer.reserve(*from.stage, rows);
      from.stage->transfer().copy_out(from.stage->rows().leaving, rows, *buffer.rows, 0);
    } catch (...) {
      from.empty_buffers.release();
      throw;
    }
    ++from.filled;
  }

  static void receive(Station& from, StageExecutor& to, const Step& step) {
    const Staging& buffer = from.buffers.at(from.taken++ % Station::kBuffers);
    try {
      to.transfer().copy_in(*buffer.rows, static_cast<int>(step.tokens.size()), to.rows().entering);
    } catch (...) {
      from.empty_buffers.release();
      throw;
    }
    from.empty_buffers.release();
  }

  // Outputs that are launched apart, and drafts, name rows of the whole step, but each micro-batch overwrites the last.
  void gather(const Flight& flight, const MicroBatch& batch) {
    if (flight.batches.size() == 1 || (flight.program == Program::kTrunk && !facts_.has_draft_head)) return;
    StageExecutor& last = *stations_.back().stage;
    const auto rows = static_cast<int>(batch.step.tokens.size());
    gathered_.reserve(last, flight.rows);
    last.transfer().copy_out(last.rows().leaving, rows, *gathered_.rows, batch.first_row);
    gathered_rows_ = batch.first_row + rows;
  }

  // ---- On the caller's thread ----

  // Each stage has the columns of its own layers.
  std::vector<uint16_t> join_routed_experts(const Flight& flight) const {
    const int64_t width = facts_.routing.computed_width();
    std::vector<uint16_t> whole(flight.rows * width);
    for (size_t part = 0; part < flight.parts.size(); ++part) {
      const MicroBatch& batch = flight.batches[part];
      const int64_t rows = std::ssize(batch.step.tokens);
      auto to = whole.begin() + batch.first_row * width;
      for (const Flight::Passage& passage : flight.parts[part].passages) {
        const std::vector<uint16_t>& own = passage.result.get().routed_experts;
        const int64_t columns = std::ssize(own) / rows;
        for (int64_t row = 0; row < rows; ++row) std::copy_n(own.begin() + row * columns, columns, to + row * width);
        to += columns;
      }
    }
    return whole;
  }

  // A copy that fails makes the next step fail.
  template <class Copy>
  void post_copy(const Copy& copy) {
    for (Station& station : stations_) {
      station.thread.post([&station, copy] {
        try {
          copy(*station.stage);
        } catch (...) {
          station.failed_copy = std::current_exception();
        }
      });
    }
  }

  void drain() {
    for (Station& station : stations_) station.thread.drain();
  }

  template <class Work>
  void for_each_stage(const Work& work) {
    drain();
    for (Station& station : stations_) work(*station.stage);
  }

  // A page or slot is the stages' own, one after another.
  template <class Bytes, class Work>
  void for_each_piece(CacheUnit unit, Bytes bytes, const Work& work) {
    for_each_stage([&](StageExecutor& stage) {
      const int64_t size = unit == CacheUnit::kPage ? stage.facts().page_bytes : stage.facts().slot_bytes;
      if (size > std::ssize(bytes)) fail("{} bytes are too few for a stage's part of the cache", bytes.size());
      if (size > 0) work(stage, bytes.first(size));
      bytes = bytes.subspan(size);
    });
  }

  ExecutorFacts facts_;
  int micro_batch_rows_;
  std::deque<Station> stations_;
  std::deque<std::shared_ptr<Flight>> flights_;
  std::shared_ptr<const Flight> latest_ = std::make_shared<Flight>();
  int64_t cut_steps_ = 0;
  // These two belong to the last stage's thread.
  Staging gathered_;
  int gathered_rows_ = 0;
};

}  // namespace

std::unique_ptr<PipelineExecutor> join_stages(std::vector<std::unique_ptr<StageExecutor>> stages,
                                              int micro_batch_rows) {
  return std::make_unique<Pipeline>(std::move(stages), micro_batch_rows);
}

}  // namespace lockstep
