// What a trainer does to a loaded model, in C++ and in C.
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "library/c_interface.h"
#include "library/state.h"
#include "model/updates/weight_update.h"

namespace lockstep {
namespace {

std::optional<std::string> label(const std::string& version) {
  return version.empty() ? std::nullopt : std::optional(version);
}

GivenTensor given(const NamedTensor& tensor) {
  const std::optional<DType> type = dtype_from_safetensors(tensor.dtype);
  if (!type) fail<UsageError>("the tensor {} has the type {}, which is not supported", tensor.name, tensor.dtype);
  if (tensor.data == nullptr) fail<UsageError>("the tensor {} has no data", tensor.name);
  return {{{tensor.name, *type, tensor.shape}, static_cast<const uint8_t*>(tensor.data)},
          tensor.gpu < 0 ? std::nullopt : std::optional(tensor.gpu)};
}

std::string text_or(const char* text, const char* fallback = "") { return text == nullptr ? fallback : text; }

template <class Action>
lockstep_status run(const lockstep_llm* llm, Action action) {
  return guarded({llm}, [&] {
    action(llm->llm);
    return LOCKSTEP_OK;
  });
}

}  // namespace

void Llm::update_weights(const std::string& path, const std::string& version) const {
  if (path.empty()) throw std::invalid_argument("the path of the weights is empty");
  with_public_errors([&] { state_->session.weights().update(path, label(version)); });
}

void Llm::update_weights(const std::vector<NamedTensor>& tensors, const std::string& version) const {
  with_public_errors([&] {
    std::vector<GivenTensor> all;
    all.reserve(tensors.size());
    for (const NamedTensor& tensor : tensors) all.push_back(given(tensor));
    state_->session.weights().update(all, label(version));
  });
}

void Llm::reload_weights() const {
  with_public_errors([&] { state_->session.weights().update(std::string(), WeightsVersion().name); });
}

const std::string& Llm::weight_version() const { return state_->session.engine().weights().name; }

void Llm::set_weight_version(const std::string& version) const {
  with_public_errors([&] { state_->session.weights().rename(version); });
}

void Llm::pause(std::string_view mode) const {
  with_public_errors([&] { state_->session.engine().pause(pause_mode(mode)); });
}

void Llm::resume() const { state_->session.engine().resume(); }
bool Llm::is_paused() const { return state_->session.engine().is_paused(); }

void Llm::reset_prefix_cache() const {
  state_->session.engine().change_weights([] {});
}

void Llm::sleep(int level, std::string_view mode) const {
  with_public_errors([&] { state_->session.weights().sleep(level, pause_mode(mode)); });
}

bool Llm::wake_up(const std::vector<std::string>& tags) const {
  return with_public_errors([&] { return state_->session.weights().wake(tags); });
}

bool Llm::is_sleeping() const { return state_->session.weights().is_asleep(); }

}  // namespace lockstep

using lockstep::Llm;
using lockstep::run;
using lockstep::text_or;

lockstep_status lockstep_update_weights(const lockstep_llm* llm, const char* path, const char* version) {
  return run(llm, [&](const Llm& model) { model.update_weights(text_or(path), text_or(version)); });
}

lockstep_status lockstep_update_tensors(const lockstep_llm* llm, const lockstep_tensor* tensors, size_t count,
                                        const char* version) {
  return run(llm, [&](const Llm& model) {
    std::vector<lockstep::NamedTensor> all;
    for (const lockstep_tensor& tensor : std::span(tensors, tensors == nullptr ? 0 : count)) {
      const size_t rank = tensor.shape == nullptr ? 0 : tensor.rank;
      all.push_back(
          {text_or(tensor.name), text_or(tensor.dtype), {tensor.shape, tensor.shape + rank}, tensor.data, tensor.gpu});
    }
    model.update_weights(all, text_or(version));
  });
}

lockstep_status lockstep_reload_weights(const lockstep_llm* llm) {
  return run(llm, [](const Llm& model) { model.reload_weights(); });
}

const char* lockstep_weight_version(const lockstep_llm* llm) { return llm->llm.weight_version().c_str(); }

lockstep_status lockstep_set_weight_version(const lockstep_llm* llm, const char* version) {
  return run(llm, [&](const Llm& model) { model.set_weight_version(text_or(version)); });
}

lockstep_status lockstep_pause(const lockstep_llm* llm, const char* mode) {
  return run(llm, [&](const Llm& model) { model.pause(text_or(mode, "abort")); });
}

void lockstep_resume(const lockstep_llm* llm) { llm->llm.resume(); }
int lockstep_is_paused(const lockstep_llm* llm) { return llm->llm.is_paused() ? 1 : 0; }

lockstep_status lockstep_reset_prefix_cache(const lockstep_llm* llm) {
  return run(llm, [](const Llm& model) { model.reset_prefix_cache(); });
}

lockstep_status lockstep_sleep(const lockstep_llm* llm, int level, const char* mode) {
  return run(llm, [&](const Llm& model) { model.sleep(level, text_or(mode, "abort")); });
}

lockstep_status lockstep_wake_up(const lockstep_llm* llm, const char* tag) {
  return run(llm,
             [&](const Llm& model) { model.wake_up(std::vector<std::string>(tag == nullptr ? 0 : 1, text_or(tag))); });
}

int lockstep_is_sleeping(const lockstep_llm* llm) { return llm->llm.is_sleeping() ? 1 : 0; }
