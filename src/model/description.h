#pragma once

#include <any>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/hasher.h"
#include "model/sublayers/forward.h"
#include "model/weights/tensor_spec.h"

namespace lockstep {

class Builder;
struct Family;
class TensorReader;

// Holds the settings of one of the kinds in sublayers/. A kind is a struct with `Built build(Builder&) const`, whose
// members are named by LOCKSTEP_HASH_MEMBERS. Where a GGUF header leaves some of them unsaid, it also has
// `void fit_to_gguf(TensorReader&, int layer)`.
template <class Built>
class AnyKind {
 public:
  template <class Kind>
  AnyKind(Kind kind) : settings_(std::move(kind)), methods_(&kMethods<Kind>) {}  // NOLINT(google-explicit-constructor)

  // Null if it is of another kind.
  template <class Kind>
  const Kind* as() const {
    return std::any_cast<Kind>(&settings_);
  }
  Built build(Builder& builder) const { return methods_->build(settings_, builder); }
  void add_to(Hasher& hasher) const { methods_->hash(settings_, hasher); }
  void fit_to_gguf(TensorReader& file, int layer) { methods_->fit_to_gguf(settings_, file, layer); }

 private:
  struct Methods {
    Built (*build)(const std::any&, Builder&);
    void (*hash)(const std::any&, Hasher&);
    void (*fit_to_gguf)(std::any&, TensorReader&, int);
  };

  template <class Kind>
  static constexpr Methods kMethods = {
      [](const std::any& settings, Builder& builder) { return std::any_cast<const Kind&>(settings).build(builder); },
      [](const std::any& settings, Hasher& hasher) { hasher.add(std::any_cast<const Kind&>(settings)); },
      [](std::any& settings, [[maybe_unused]] TensorReader& file, [[maybe_unused]] int layer) {
        [[maybe_unused]] auto& kind = std::any_cast<Kind&>(settings);
        if constexpr (requires { &Kind::fit_to_gguf; }) kind.fit_to_gguf(file, layer);
      }};

  std::any settings_;
  const Methods* methods_;
};

using AnyBranch = AnyKind<Branch>;
using AnyResidual = AnyKind<Joint>;

// A layer has a sublayer in each place.
enum class Place : uint8_t { kMixer, kMlp };

// RMSNorm, a branch that reads it, and a residual connection that takes the branch's output.
struct Sublayer {
  int layer = 0;
  Place place = Place::kMixer;
  AnyBranch branch;
  AnyResidual residual;
};

// The MTP head, which is one more layer.
struct DraftHead {
  std::string prefix;          // of its layer's tensors in safetensors
  bool has_embedding = false;  // of its own, rather than the trunk's
  bool has_head = false;
};

// A model's shapes and settings, whichever file they came from.
struct ModelDescription {
  const Family* family = nullptr;
  Layout layout = Layout::kSafetensors;
  int vocabulary = 0;
  int hidden = 0;
  int layers = 0;  // of the trunk
  int trained_context = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  float embedding_scale = 1;
  float logit_cap = 0;              // 0 is none
  int normed_streams = 1;           // each norm of the residual has weights for so many copies of it
  std::vector<Sublayer> sublayers;  // the trunk's in order, then the draft head's
  std::optional<DraftHead> draft;

  int draft_index() const { return layers; }

  void add_layer(AnyBranch mixer, AnyBranch mlp, const AnyResidual& residual) {
    const int layer = sublayers.empty() ? 0 : sublayers.back().layer + 1;
    sublayers.push_back({layer, Place::kMixer, std::move(mixer), residual});
    sublayers.push_back({layer, Place::kMlp, std::move(mlp), residual});
  }

  void drop_draft() {
    draft.reset();
    std::erase_if(sublayers, [&](const Sublayer& sublayer) { return sublayer.layer == draft_index(); });
  }

  // For each layer, the draft head's included, its branch in that place; null where that is of another kind.
  template <class Kind>
  std::vector<const Kind*> branches(Place place) const {
    std::vector<const Kind*> found;
    for (const Sublayer& sublayer : sublayers) {
      if (sublayer.place == place) found.push_back(sublayer.branch.as<Kind>());
    }
    return found;
  }
};

}  // namespace lockstep
