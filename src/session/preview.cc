// The loaders open sparse files that have the real ones' headers and sizes, so they judge a preview as they would the
// model.
#include "session/preview.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/parallel.h"
#include "base/scratch_file.h"
#include "formats/safetensors.h"
#include "formats/scalars.h"
#include "model/files/gguf.h"
#include "model/vision/tower.h"
#include "session/download_checks.h"
#include "text/tokenizer.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kRequestsAtOnce = 8;

class ScratchFolder {
 public:
  ScratchFolder() : path(scratch_folder() / "lockstep-XXXXXX") {
    if (mkdtemp(path.data()) == nullptr) fail("cannot make the folder {}: {}", path, std::strerror(errno));
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  // Makes the folders that `name` lies in.
  fs::path place(const fs::path& name) const {
    fs::create_directories((path / name).parent_path());
    return path / name;
  }

  std::string path;
};

std::string fetch_safetensors_header(const HubFile& file) {
  constexpr uint64_t kUsualBytes = 1 << 16;
  std::string start = file.read(0, std::min(kUsualBytes, file.size));
  if (start.size() <= sizeof(uint64_t)) return start;
  const auto length = load_unaligned<uint64_t>(reinterpret_cast<const uint8_t*>(start.data()));
  const uint64_t end = std::min(sizeof(uint64_t) + length, file.size);
  if (length <= kMaxSafetensorsHeaderBytes && end > start.size()) start += file.read(start.size(), end - start.size());
  return start;
}

// The few values that a loader looks at. Short lists of integers are settings, and are fetched. A tensor's scale may
// not be zero, and bytes of 0x3C make an ordinary positive number in every type.
void fill_small_tensors(const HubFile& remote, File& file, const fs::path& path) {
  constexpr int64_t kMostSettings = 512;
  TensorTable tensors;
  const auto bytes = tensors.map_file(path);
  parse_safetensors(bytes, path.string(), tensors);
  for (const Tensor& tensor : tensors.all()) {
    if (!tensor.unsupported_type.empty() || tensor.elements() == 0) continue;
    const bool is_setting =
        tensor.type == DType::kI64 && tensor.elements() <= kMostSettings && !tensor.name.ends_with(".weight_shape");
    if (!is_setting && tensor.elements() > 1) continue;
    const int64_t offset = tensor.data - bytes.data();
    lseek(file.descriptor(), offset, SEEK_SET);
    file.write(is_setting ? remote.read(offset, tensor.bytes()) : std::string(tensor.bytes(), 0x3C));
  }
}

void write_stand_in(const HubFile& remote, bool is_gguf, const fs::path& path) {
  GgufFile parsed;
  File file(path, O_WRONLY | O_CREAT | O_EXCL);
  file.write(is_gguf ? fetch_gguf_header(remote, parsed) : fetch_safetensors_header(remote));
  file.truncate(remote.size);
  if (!is_gguf) fill_small_tensors(remote, file, path);
}

// The files stay mapped once their folder is gone.
Model open_stand_in(const HubModel& remote, const ScratchFolder& scratch) {
  const bool is_gguf = remote.folder.empty();
  std::vector<HubFile> files = remote.weights;
  if (remote.draft_head) files.push_back(*remote.draft_head);
  const auto write = [&](int64_t i) { write_stand_in(files[i], is_gguf, scratch.place(files[i].name)); };
  parallel_for(std::ssize(files), write, kRequestsAtOnce);
  if (is_gguf) {
    const fs::path head = remote.draft_head ? scratch.place(files.back().name) : fs::path();
    return open_gguf_model(scratch.place(files[0].name), head);
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(remote.folder)) {
    const fs::path link = scratch.place(entry.path().lexically_relative(remote.folder));
    if (entry.is_regular_file() && !fs::exists(link)) fs::create_symlink(fs::absolute(entry.path()), link);
  }
  Model model = open_model(scratch.path);
  model.name = remote.repository;
  return model;
}

Model open_preview(const HubModel& remote, const TowerOptions& tower) {
  const ScratchFolder scratch;
  try {
    Model model = open_stand_in(remote, scratch);
    Tokenizer::load(model.path);
    add_tower(model, tower);
    return model;
  } catch (const Error& error) {
    std::string message = error.what();
    const size_t size = scratch.path.size();
    for (size_t at = 0; (at = message.find(scratch.path, at)) != std::string::npos; at += remote.repository.size()) {
      message.replace(at, size, remote.repository);
    }
    throw Error(message);
  }
}

}  // namespace

ModelPreview preview_model(ModelOptions options) {
  if (!options.twin.format.empty() || options.twin.layers > 0) return {find_model(options)};
  ModelPreview preview;
  const auto local = preview_model(options.model, loader_checks(options.tower), [&](const HubModel& remote) {
    preview = {open_preview(remote, options.tower), remote.bytes_to_download};
  });
  if (!local) return preview;
  options.model = *local;
  return {find_model(options)};
}

}  // namespace lockstep
