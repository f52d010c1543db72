#pragma once

#include <array>
#include <functional>
#include <map>
#include <vector>

#include "backend/cuda/runtime/resources.h"
#include "backend/cuda/runtime/step_descriptor.h"
#include "backend/cuda/sampling/records.h"
#include "backend/diagnostics.h"

namespace lockstep::cuda {

// Sends steps to the GPU, two at a time, and replays as graphs those whose shape has been seen before.
class StepRunner {
 public:
  explicit StepRunner(Gpu& gpu);

  void plan_for(const CacheShape& shape);
  void launch(const Step& step, int program_id, const std::function<void()>& program);
  StepResult collect();
  bool is_idle() const { return launched_ == collected_; }
  int64_t recorded() const { return recorded_; }
  int64_t replayed() const { return replayed_; }

  void start_profile() { profiling_ = true; }
  std::vector<OperationTime> finish_profile();

  // What follows is for operations, inside a program.
  const Step& step() const { return *step_; }
  const StepDescriptor& descriptor() const { return descriptor_; }
  template <class T>
  const T* on_device(Section section) const {
    return reinterpret_cast<const T*>(device_descriptor_.as<int32_t>() + section.offset);
  }
  // The pool, with the edits and counted tokens. Where those outgrow the device's copy, they are read from the host.
  const int32_t* sampling_pool() const;
  TokenId* drawn() const { return drawn_.as<TokenId>(); }
  SampleRecord* samples() const { return in_flight().samples.as<SampleRecord>(); }
  bool has_reports() const { return has_reports_; }
  // Null unless the step keeps its routed experts; else where the next MoE layer's begin, in the first row.
  uint16_t* next_routed_experts(int rows, int active);
  // Null unless the step keeps its logits.
  float* kept_logits(int vocabulary);
  // These are in pinned host memory, so that no request takes device memory.
  const float* embeddings() const { return in_flight().embeddings.as<float>(); }
  const uint32_t* masks() const { return in_flight().masks.as<uint32_t>(); }
  float* kept_hidden(int64_t values);

  // Runs `check` now, and again before each replay.
  void require(const std::function<void()>& check);
  // Fails if the rows cannot hold the result; otherwise sets their count and scales, now and at each replay.
  void will_write(Rows& rows, int count, int width, const TokenScales& scales = {});
  // For token mixers: the rows are one for each token, and the step names only pages or slots that the cache has.
  void require_token_rows(const Rows& rows, int width) const;
  void require_pages(const DeviceCache& cache);
  void require_slots(const DeviceCache& cache);

 private:
  // The buffers of one outstanding step. Kernels use the pinned ones directly, with no trip through the copy engine.
  struct InFlight {
    Buffer descriptor;
    Buffer samples;
    Buffer logits;
    Buffer embeddings;
    Buffer masks;
    Buffer hidden;
    Buffer routed_experts;
    Buffer stamps;
    Event done;
    int outputs = 0;
    int kept_vocabulary = 0;
    int64_t hidden_values = 0;
    int64_t routed_values = 0;
    SampleLayout sample_layout;
    std::vector<Label> labels;
  };

  struct Recording {
    Graph graph;
    std::vector<std::function<void()>> host_work;
    std::vector<Label> labels;
    int64_t last_used = 0;  // in launches
    int sightings = 0;
  };

  const InFlight& in_flight() const { return in_flight_.at(launched_ % 2); }
  InFlight& in_flight() { return in_flight_.at(launched_ % 2); }
  void reserve_pinned(Buffer& buffer, int64_t bytes);
  void fill_in_flight(const Step& step);
  void dispatch(int program_id, const std::function<void()>& program);
  Recording& find_recording(std::vector<int> key);
  void enqueue(const std::function<void()>& program);
  void record(Recording& recording, const std::function<void()>& program);
  void add_to_profile(const InFlight& in_flight);

  Gpu& gpu_;
  Geometries geometries_;
  std::array<InFlight, 2> in_flight_;
  int64_t launched_ = 0;
  int64_t collected_ = 0;
  Buffer device_descriptor_;
  Buffer drawn_;
  int drawn_count_ = 0;

  const Step* step_ = nullptr;
  StepDescriptor descriptor_;
  bool has_reports_ = false;
  int routed_experts_ = 0;  // columns handed out so far
  std::vector<std::function<void()>> host_work_;
  std::map<std::vector<int>, Recording> recordings_;
  int recorded_generation_ = 0;

  int64_t recorded_ = 0;
  int64_t replayed_ = 0;
  bool profiling_ = false;
  std::vector<OperationTime> profile_;
};

}  // namespace lockstep::cuda
