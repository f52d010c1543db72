#include "backend/cuda/runtime/step_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "backend/common/validation.h"
#include "backend/cuda/indexed/plan.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxOutputs = 1 << 16;
constexpr size_t kMaxRecordings = 512;
constexpr int kSightingsToRecord = 2;
constexpr int64_t kLeastBufferBytes = 1 << 20;
// Allocated at the start, so that no request can run the device out of memory.
constexpr int64_t kDeviceDescriptorWords = 8 << 20;

int64_t power_of_two(int64_t least) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(least))); }

void check_limit(int limit, const DeviceCache::Pool& pool) {
  if (limit > pool.count) fail("a step names a {} outside a cache of {}", pool.noun, pool.count);
}

}  // namespace

StepRunner::StepRunner(Gpu& gpu)
    : gpu_(gpu),
      device_descriptor_(gpu.allocate(4 * kDeviceDescriptorWords)),
      drawn_(gpu.allocate(kMaxOutputs * int64_t{sizeof(TokenId)})) {
  for (InFlight& in_flight : in_flight_) {
    in_flight.done = make_event();
    in_flight.stamps = gpu.allocate(Gpu::kMaxStamps * int64_t{sizeof(uint64_t)});
  }
}

void StepRunner::plan_for(const CacheShape& shape) {
  for (const AttentionShape& layer : shape.attention_layers) geometries_.attention.insert(geometry_of(layer));
  for (const LatentShape& layer : shape.latent_layers) geometries_.latent.insert(geometry_of(layer));
  for (const IndexedShape& layer : shape.indexed_layers) geometries_.latent.insert(geometry_of(layer));
  geometries_.places_rows |= !shape.indexed_layers.empty() || !shape.ngram_layers.empty();
}

const int32_t* StepRunner::sampling_pool() const {
  const Buffer& whole =
      std::ssize(descriptor_.words) > kDeviceDescriptorWords ? in_flight().descriptor : device_descriptor_;
  return whole.as<int32_t>() + descriptor_.pool.offset;
}

void StepRunner::reserve_pinned(Buffer& buffer, int64_t bytes) {
  if (bytes <= buffer.bytes()) return;
  gpu_.synchronize();
  buffer = {};
  buffer = Buffer::pinned(std::max(bytes, kLeastBufferBytes));
  gpu_.invalidate_graphs();
}

void StepRunner::fill_in_flight(const Step& step) {
  InFlight& next = in_flight();
  const int64_t descriptor_bytes = std::ssize(descriptor_.words) * 4;
  next.outputs = descriptor_.outputs.count;
  next.kept_vocabulary = 0;
  next.hidden_values = 0;
  if (next.outputs > kMaxOutputs) fail("a step has {} outputs; the limit is {}", next.outputs, kMaxOutputs);
  if (descriptor_.drawn_limit > drawn_count_) fail("the previous step had no output {}", descriptor_.drawn_limit - 1);
  if (descriptor_.pool.offset + descriptor_.pool.count > kDeviceDescriptorWords) {
    fail("a step names {} pages, too many for the GPU; lower --max-sequences or --context", descriptor_.pool.count);
  }
  reserve_pinned(next.descriptor, descriptor_bytes);
  reserve_pinned(next.embeddings, std::ssize(step.embeddings) * 4);
  std::ranges::copy(step.embeddings, next.embeddings.as<float>());
  // Growth waits for the GPU, so it must be rare.
  if (!step.masks.empty()) reserve_pinned(next.masks, power_of_two(std::ssize(step.masks) * 4));
  std::ranges::copy(step.masks, next.masks.as<uint32_t>());
  std::memcpy(next.descriptor.as(), descriptor_.words.data(), descriptor_bytes);
  has_reports_ = std::ranges::any_of(step.outputs, has_report);
  next.sample_layout = SampleLayout(step.outputs);
  reserve_pinned(next.samples, power_of_two(next.sample_layout.bytes()));
  next.sample_layout.prepare(next.samples.as<SampleRecord>());
  next.routed_values = std::ssize(step.tokens) * step.routed_experts;
  if (next.routed_values > 0) reserve_pinned(next.routed_experts, power_of_two(2 * next.routed_values));
}

void StepRunner::launch(const Step& step, int program_id, const std::function<void()>& program) {
  if (launched_ - collected_ == 2) fail("a third step was launched before the first was collected");
  validate(step, program_id);
  descriptor_ = make_step_descriptor(step, geometries_, gpu_.features());
  fill_in_flight(step);
  step_ = &step;
  try {
    dispatch(program_id, program);
  } catch (...) {
    step_ = nullptr;
    gpu_.drop_held();
    gpu_.end_labels();
    // Kernels launched before the failure may still read the pinned buffers that the next step will overwrite.
    cudaStreamSynchronize(gpu_.stream());
    throw;
  }
  step_ = nullptr;
  check(cudaEventRecord(in_flight().done.get(), gpu_.stream()), "launching a step");
  drawn_count_ = in_flight().outputs;
  ++launched_;
}

void StepRunner::dispatch(int program_id, const std::function<void()>& program) {
  // Prefill is not recorded: its kernels take longer than their launches, and its layout seldom comes again.
  const bool decodes = std::all_of(step_->sequences.begin(), step_->sequences.end(),
                                   [](const StepSequence& sequence) { return sequence.rows <= kDecodeRunTokens; });
  if (program_id == 0 || !decodes) return enqueue(program);
  if (recorded_generation_ != gpu_.generation()) recordings_.clear();
  recorded_generation_ = gpu_.generation();

  std::vector<int> key = descriptor_.layout();
  key.insert(key.end(), {program_id, static_cast<int>(launched_ % 2), step_->keep_logits ? 1 : 0, profiling_ ? 1 : 0});
  key.insert(key.end(), {has_reports_ ? 1 : 0, step_->routed_experts, step_->embedding_parts});
  Recording& recording = find_recording(std::move(key));
  // A layout's first run loads kernels and sizes buffers.
  if (recording.graph == nullptr && ++recording.sightings < kSightingsToRecord) return enqueue(program);
  if (recording.graph == nullptr) record(recording, program);
  for (const auto& work : recording.host_work) work();
  if (profiling_) in_flight().labels = recording.labels;
  check(cudaGraphLaunch(recording.graph.get(), gpu_.stream()), "launching a step");
  ++replayed_;
}

// The layout that has gone unused the longest makes room for a new one.
StepRunner::Recording& StepRunner::find_recording(std::vector<int> key) {
  if (recordings_.size() == kMaxRecordings && !recordings_.contains(key)) {
    recordings_.erase(std::ranges::min_element(recordings_, {}, [](const auto& one) { return one.second.last_used; }));
  }
  Recording& recording = recordings_[std::move(key)];
  recording.last_used = launched_;
  return recording;
}

void StepRunner::enqueue(const std::function<void()>& program) {
  host_work_.clear();
  routed_experts_ = 0;
  if (profiling_) gpu_.begin_labels(in_flight().stamps.as<uint64_t>());
  const int64_t units = std::min(std::ssize(descriptor_.words), kDeviceDescriptorWords) / 4;
  gpu_.serialize_next_launch();
  gpu_.launch(copy_kernel(), {static_cast<int>(std::min<int64_t>(units / 256, 256))},
              CopyArgs{.from = in_flight().descriptor.as(), .to = device_descriptor_.as(), .units = units},
              {"fetch step"});
  // Later kernels read the descriptor before they wait.
  gpu_.serialize_next_launch();
  program();
  gpu_.release_held();
  if (profiling_) gpu_.launch(copy_kernel(), {}, CopyArgs{}, {});
  in_flight().labels = gpu_.end_labels();
}

void StepRunner::record(Recording& recording, const std::function<void()>& program) {
  gpu_.set_recording(true);
  cudaStream_t stream = gpu_.stream();
  cudaGraph_t captured = nullptr;
  try {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "recording a step");
    enqueue(program);
  } catch (...) {
    gpu_.set_recording(false);
    if (cudaStreamEndCapture(stream, &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  gpu_.set_recording(false);
  check(cudaStreamEndCapture(stream, &captured), "recording a step");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured), "recording a step");
  recording = {Graph(graph), std::move(host_work_), in_flight().labels, launched_};
  ++recorded_;
}

StepResult StepRunner::collect() {
  if (collected_ == launched_) fail("there is no step to collect");
  const InFlight& oldest = in_flight_.at(collected_++ % 2);
  check(cudaEventSynchronize(oldest.done.get()), "running a step");
  if (profiling_) add_to_profile(oldest);
  const uint16_t* routed = oldest.routed_experts.as<uint16_t>();
  const float* logits = oldest.logits.as<float>();
  const float* hidden = oldest.hidden.as<float>();
  return {oldest.sample_layout.read(oldest.samples.as<SampleRecord>()),
          {logits, logits + int64_t{oldest.outputs} * oldest.kept_vocabulary},
          {hidden, hidden + oldest.hidden_values},
          {routed, routed + oldest.routed_values}};
}

float* StepRunner::kept_logits(int vocabulary) {
  if (!step().keep_logits) return nullptr;
  reserve_pinned(in_flight().logits, int64_t{in_flight().outputs} * vocabulary * 4);
  require([this, vocabulary] { in_flight().kept_vocabulary = vocabulary; });
  return in_flight().logits.as<float>();
}

float* StepRunner::kept_hidden(int64_t values) {
  reserve_pinned(in_flight().hidden, values * 4);
  require([this, values] { in_flight().hidden_values = values; });
  return in_flight().hidden.as<float>();
}

uint16_t* StepRunner::next_routed_experts(int rows, int active) {
  if (step().routed_experts == 0) return nullptr;
  const int first = std::exchange(routed_experts_, routed_experts_ + active);
  validate_routed_experts(step(), rows, routed_experts_);
  return in_flight().routed_experts.as<uint16_t>() + first;
}

void StepRunner::require(const std::function<void()>& check) {
  check();
  host_work_.push_back(check);
}

void StepRunner::will_write(Rows& rows, int count, int width, const TokenScales& scales) {
  if (width != rows.width || count > rows.capacity) {
    fail("{} rows of {} values do not fit {} rows of {}", count, width, rows.capacity, rows.width);
  }
  require([&target = device_rows(rows), count, scales] {
    target.count = count;
    target.token_scales = scales;
  });
}

void StepRunner::require_token_rows(const Rows& rows, int width) const {
  check_rows(rows, descriptor_.tokens.count, width);
}

void StepRunner::require_pages(const DeviceCache& cache) {
  require([this, &cache] {
    if (!descriptor_.has_pages) fail("a step lists too few pages for one of its sequences");
    check_limit(descriptor_.page_limit, cache.pages());
  });
}

void StepRunner::require_slots(const DeviceCache& cache) {
  require([this, &cache] { check_limit(descriptor_.slot_limit, cache.slots()); });
}

// A kernel's time runs from when its inputs were ready to when the next one's were.
void StepRunner::add_to_profile(const InFlight& in_flight) {
  std::vector<uint64_t> stamps(in_flight.labels.size());
  check(cudaMemcpy(stamps.data(), in_flight.stamps.as(), stamps.size() * sizeof(uint64_t), cudaMemcpyDefault),
        "profiling");
  for (size_t i = 0; i + 1 < stamps.size(); ++i) {
    const Label& label = in_flight.labels[i];
    auto entry = std::find_if(profile_.begin(), profile_.end(),
                              [&](const OperationTime& time) { return time.name == label.name; });
    if (entry == profile_.end()) entry = profile_.insert(entry, {label.name});
    ++entry->calls;
    entry->seconds += static_cast<double>(static_cast<int64_t>(stamps[i + 1] - stamps[i])) * 1e-9;
    entry->bytes += label.bytes;
    entry->flops += label.flops;
  }
}

std::vector<OperationTime> StepRunner::finish_profile() {
  profiling_ = false;
  return std::exchange(profile_, {});
}

}  // namespace lockstep::cuda
