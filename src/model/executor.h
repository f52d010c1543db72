#pragma once

#include <cstdint>

#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep {

struct ExecutorFacts {
  int vocabulary = 0;
  bool has_pages = false;       // some layer attends, so sequences need pages
  bool has_slots = false;       // some layer is recurrent, so sequences need a state slot
  bool has_draft_head = false;  // launch_draft may be called
  CacheCapacity capacity;
  int context = 0;        // most tokens in one sequence
  int max_sequences = 0;  // most sequences in one step
  int max_step_rows = 0;  // most tokens in one step; any of them may be an output
};

// Whose rows a draft step's `source_rows` name. Each stays valid until the next step of its own kind has read it.
enum class DraftSource : uint8_t {
  kTrunk,  // the latest trunk step
  kDraft,  // the latest draft step, for a deeper draft
};

// A loaded model with its cache: all that the engine drives. One thread uses it at a time.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual const ExecutorFacts& facts() const = 0;

  // Starts a step through the trunk. Every step is collected, and at most two are outstanding.
  virtual void launch(const Step& step) = 0;
  // Starts a step through the draft (MTP) head. A row pairs the hidden state of its source row with the token that
  // followed it, and predicts the token after that. The head attends over a layer of its own in the sequence's
  // pages, so every earlier position must have passed through it. It touches no slot.
  virtual void launch_draft(const Step& step, DraftSource source) = 0;
  // Waits for the oldest step not yet collected.
  virtual StepResult collect() = 0;
  // Whether a back end may replay recorded steps, as it does at first. It changes no bit.
  virtual void allow_replay(bool allowed) = 0;

  // Copies take effect after the steps launched so far and before later ones.
  virtual void copy_page(int from, int to) = 0;
  virtual void copy_slot(int from, int to) = 0;
};

}  // namespace lockstep
