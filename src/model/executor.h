#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/shapes.h"
#include "backend/step.h"
#include "base/error.h"

namespace lockstep {

struct Adapter;
class ImageEncoder;

// How routed experts are reported: for each token, `active` numbers for each of `layers`.
struct RoutingShape {
  int layers = 0;  // all of the trunk's; those without experts report zeros
  int experts = 0;
  int active = 0;
  std::vector<int> expert_layers;  // none in a dense model

  int width() const { return layers * active; }
  int computed_width() const { return static_cast<int>(expert_layers.size()) * active; }  // as a step keeps them
};

struct ExecutorFacts {
  int vocabulary = 0;
  int hidden = 0;               // the width of an embedding or a hidden state
  int adapters = 0;             // slots for LoRA adapters, numbered from 1
  int adapter_rank = 0;         // the largest that a slot takes
  bool has_pages = false;       // some layer attends, so sequences need pages
  bool has_slots = false;       // some layer is recurrent, so sequences need a state slot
  bool has_draft_head = false;  // the draft programs may be launched
  CacheCapacity capacity;
  int context = 0;        // most tokens in one sequence
  int max_sequences = 0;  // most sequences in one step, and the number of places
  int max_step_rows = 0;  // most tokens in one step; any of them may be an output
  RoutingShape routing;
  // For read_cache and write_cache, which a model with no layout lacks.
  std::string cache_layout;
  int64_t page_bytes = 0;
  int64_t slot_bytes = 0;
  bool sees_images = false;  // it has an image encoder
  int embedding_parts = 1;   // see Step::embedding_parts
};

// What a step runs through.
enum class Program : uint8_t {
  kTrunk,        // the next two in one launch, without holds
  kTrunkLayers,  // token counts, embedding and layers; it returns the step's hidden rows, and no samples
  // Holds, LM head and sampling, for a step with no tokens. Its rows are held ones, or those of the kTrunkLayers step
  // just before.
  kTrunkOutputs,
  // The draft (MTP) head. A row pairs the hidden state of its source row with the token that followed it, and predicts
  // the token after that. The head attends over a layer of its own in the sequence's pages, so every earlier position
  // must have passed through it. It touches no slot.
  kFirstDraft,   // `source_rows` name rows of the latest trunk step
  kDeeperDraft,  // they name rows of the latest draft step
};

constexpr bool is_draft(Program program) { return program == Program::kFirstDraft || program == Program::kDeeperDraft; }

// A loaded model with its cache: all that the engine drives. One thread uses it at a time.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual const ExecutorFacts& facts() const = 0;

  // Every launch is collected, and at most two are outstanding.
  virtual void launch(Program program, const Step& step) = 0;
  // Waits for the oldest step not yet collected.
  virtual StepResult collect() = 0;
  // What a request gets for a final hidden state: the state itself, or a classifier's logits.
  virtual std::vector<float> pool(std::span<const float> hidden) const { return {hidden.begin(), hidden.end()}; }
  // Whether a back end may replay recorded steps, as it does at first. It changes no bit.
  virtual void allow_replay(bool allowed) = 0;

  // Copies take effect after the steps launched so far and before later ones.
  virtual void copy_page(int from, int to) = 0;
  virtual void copy_slot(int from, int to) = 0;
  // So do these, which move a whole page or slot to and from the host.
  virtual void read_cache(CacheUnit /*unit*/, int /*index*/, std::span<uint8_t> /*to*/) {}
  virtual void write_cache(CacheUnit /*unit*/, int /*index*/, std::span<const uint8_t> /*from*/) {}
  // As in Cache.
  virtual std::shared_ptr<uint8_t> staging_memory(int64_t /*bytes*/) { return nullptr; }

  virtual ImageEncoder* image_encoder() { return nullptr; }

  // Puts an adapter into the slot that sequences then name, with no step outstanding. The adapter need not stay.
  virtual void load_adapter(int /*slot*/, const Adapter& /*adapter*/) { fail("this model has no slots for adapters"); }
};

}  // namespace lockstep
