#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/resources.h"

namespace lockstep {

struct BackendInfo {
  std::string name;              // "reference", "cpu" or "cuda"
  std::string hardware;          // for people
  std::string numerics;          // changes whenever the bits may; part of the fingerprint
  bool has_own_memory = false;   // apart from the host's
  bool is_asynchronous = false;  // launch returns before the work is done
  int preferred_step_rows = 0;   // enough rows to run GEMMs at full rate
  int head_tile = 48;            // outputs in one tile of logits: enough to hide the reading of the head's weights
};

// What a model will ask of a back end. The sources need only their shapes and types, and no data.
struct Needs {
  int hidden = 0;
  int vocabulary = 0;
  CacheShape cache;
  std::vector<const MatrixSource*> matrices;
  std::vector<GroupShape> groups;
  std::vector<const ExpertsSource*> experts;
  bool draft_head = false;
  bool hyper_connections = false;
  int patch_head_size = 0;  // of a vision tower's attention
};

struct Support {
  std::string obstacle;  // for users: the first thing that the back end cannot run; empty when there is none

  explicit operator bool() const { return obstacle.empty(); }
};

// What a back end can run, and how much memory that takes. None of these reads a weight or launches anything.
class Capabilities {
 public:
  virtual ~Capabilities() = default;

  virtual BackendInfo info() const = 0;
  // Whatever passes this runs, given the memory.
  virtual Support supports(const Needs& needs) const = 0;

  // The sizes below may fail for what `supports` refuses.
  virtual int64_t free_bytes() const = 0;
  virtual int64_t matrix_bytes(const MatrixSource& source) const = 0;
  virtual int64_t grouped_bytes(const GroupShape& shape) const = 0;
  virtual int64_t experts_bytes(const ExpertsSource& source) const = 0;
  virtual int64_t adapters_bytes(const AdapterShape& shape) const = 0;
  virtual int64_t rows_bytes(RowsKind kind, int capacity, int width) const = 0;
  virtual int64_t page_bytes(const CacheShape& shape) const = 0;
  virtual int64_t slot_bytes(const CacheShape& shape) const = 0;
  virtual int64_t workspace_bytes(const CacheShape& shape, int step_rows) const = 0;
  // All MoE layers share the workspace of the largest.
  virtual int64_t experts_workspace_bytes(const ExpertsSource& source, int step_rows) const = 0;
  // So do all matrices that have adapters.
  virtual int64_t adapters_workspace_bytes(const AdapterShape& shape, int step_rows) const = 0;
};

}  // namespace lockstep
