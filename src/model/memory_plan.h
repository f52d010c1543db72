#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "backend/capabilities.h"
#include "base/error.h"
#include "model/model.h"
#include "model/stage.h"

namespace lockstep {

inline constexpr int kUsualAdapters = 4;
inline constexpr int kUsualAdapterRank = 16;

// A zero is fitted to free memory. Only `kv_type` can change a bit of the results.
struct LoadOptions {
  KvType kv_type = KvType::k16Bit;
  bool draft_head = false;  // loads the MTP head if the model has one
  int context = 0;          // --context
  int max_sequences = 0;    // --max-sequences
  int step_rows = 0;
  int pages = 0;                 // the whole pool, shared by running sequences and the prefix cache
  int slots = 0;                 // one per running sequence, and the rest for checkpoints
  int64_t memory_limit = 0;      // --memory-limit: bytes to use at most on the back end's device
  int64_t host_cache_bytes = 0;  // for the host tier, on a back end that has one; 0 is none
  int64_t pinned_limit = 0;      // --pinned-limit: experts that need more host memory than this are read from disk
  bool enable_lora = false;      // makes room for LoRA adapters
  int max_loras = 0;             // --max-loras: adapters in one step; 0 is kUsualAdapters
  int max_lora_rank = 0;         // --max-lora-rank; 0 is kUsualAdapterRank
  int micro_batch_rows = 256;    // of a split model: the fewest that are worth another pass over the weights
};

// The part of a model that one back end is to hold.
struct Placement {
  Stage stage;
  int stages = 1;     // of the model, which all draw on the host's memory
  int on_device = 1;  // those of them that draw on this back end's
};

struct MemoryPlan {
  Stage stage;
  CacheShape shape;
  CacheCapacity capacity;
  bool draft_head = false;
  int context = 0;
  int max_sequences = 0;
  int step_rows = 0;
  int head_tile = 0;               // outputs whose logits are held at once
  int resident_experts = 0;        // of each layer, where the device cannot hold them all; otherwise 0
  bool experts_from_disk = false;  // the host's memory cannot hold them either
  int adapters = 0;                // slots for LoRA adapters
  int adapter_rank = 0;
  int64_t weight_bytes = 0;
  int64_t adapter_bytes = 0;  // of all slots
  int64_t working_bytes = 0;  // rows and the back end's workspace
  int64_t page_bytes = 0;     // of one page
  int64_t slot_bytes = 0;     // of one slot
  int64_t twin_bytes = 0;     // a twin's generated weights, where they share the back end's memory
  int64_t free_bytes = 0;

  int64_t cache_bytes() const { return capacity.pages * page_bytes + capacity.slots * slot_bytes; }
  int64_t total_bytes() const { return weight_bytes + adapter_bytes + working_bytes + cache_bytes() + twin_bytes; }
};

// The message gives the bytes needed, the bytes free and the flag to change.
class DoesNotFit : public Error {
 public:
  DoesNotFit(const std::string& message, MemoryPlan smallest) : Error(message), smallest(std::move(smallest)) {}
  MemoryPlan smallest;  // that the options allow
};

// Reads no weight. Throws DoesNotFit, or an Error that names what the back end cannot run.
MemoryPlan plan_memory(const Model& model, const Capabilities& backend, const LoadOptions& options,
                       const Placement& placement = {});
// Only what does not depend on free memory: the shape, and the bytes of weights, adapters, a page and a slot.
MemoryPlan measure_stage(const Model& model, const Capabilities& backend, const LoadOptions& options, Stage stage);

// One line for the log: context, sequences and where the memory goes.
std::string summarize(const MemoryPlan& plan);

}  // namespace lockstep
