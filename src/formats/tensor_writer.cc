#include "formats/tensor_writer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "base/error.h"
#include "base/integers.h"
#include "base/json.h"

namespace lockstep {
namespace {

template <class T>
void append_number(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

void append_text(std::string& out, std::string_view text) {
  append_number<uint64_t>(out, text.size());
  out += text;
}

void append_value(std::string& out, const GgufValue& value) {
  if (value.is_array) append_number(out, static_cast<uint32_t>(GgufType::kArray));
  append_number(out, static_cast<uint32_t>(value.type));
  if (value.is_array) append_number<uint64_t>(out, value.integers.size() + value.reals.size() + value.strings.size());
  for (const std::string& text : value.strings) append_text(out, text);
  visit_gguf_number(value.type, [&]<class T>(T) {
    for (const int64_t integer : value.integers) append_number(out, static_cast<T>(integer));
    for (const double real : value.reals) append_number(out, static_cast<T>(real));
  });
}

}  // namespace

TensorWriter TensorWriter::gguf(const std::filesystem::path& path, const GgufMetadata& metadata,
                                std::span<const TensorInfo> tensors) {
  const int64_t alignment = metadata.find_integer("general.alignment").value_or(kGgufDefaultAlignment);
  std::string header(kGgufMagic);
  append_number<uint32_t>(header, 3);
  append_number<uint64_t>(header, tensors.size());
  append_number<uint64_t>(header, metadata.entries().size());
  for (const auto& [key, value] : metadata.entries()) {
    append_text(header, key);
    append_value(header, value);
  }
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    check_shape(tensor, path.string());
    append_text(header, tensor.name);
    append_number<uint32_t>(header, tensor.shape.size());
    std::for_each(tensor.shape.rbegin(), tensor.shape.rend(), [&](int64_t extent) { append_number(header, extent); });
    const int type = dtype_info(tensor.type).gguf.tensor_type;
    if (type < 0) fail("a GGUF file cannot hold {} tensors", dtype_name(tensor.type));
    append_number<uint32_t>(header, type);
    append_number(header, offset);
    offset += round_up(tensor.bytes(), alignment);
  }
  header.resize(round_up<size_t>(header.size(), alignment));
  return {path, header, tensors, alignment};
}

TensorWriter TensorWriter::safetensors(const std::filesystem::path& path, std::span<const TensorInfo> tensors) {
  std::string json = R"({"__metadata__":{"format":"pt"})";
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    check_shape(tensor, path.string());
    const std::string_view type = dtype_info(tensor.type).safetensors_name;
    if (type.empty()) fail("a safetensors file cannot hold {} tensors", dtype_name(tensor.type));
    json += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", dump_json(tensor.name), type,
                        fmt::join(tensor.shape, ","), offset, offset + tensor.bytes());
    offset += tensor.bytes();
  }
  json += '}';
  json.resize(round_up<size_t>(json.size(), 8), ' ');
  std::string header;
  append_text(header, json);
  return {path, header, tensors, 1};
}

TensorWriter::TensorWriter(const std::filesystem::path& path, std::string_view header,
                           std::span<const TensorInfo> tensors, int64_t alignment)
    : file_(std::make_unique<AtomicFileWriter>(path)), tensors_(tensors.begin(), tensors.end()), alignment_(alignment) {
  file_->write(header);
  close_full_tensors();
}

void TensorWriter::write(std::span<const uint8_t> bytes) {
  while (!bytes.empty()) {
    if (current_ == tensors_.size()) throw std::logic_error("more bytes were written than the tensors hold");
    const int64_t count = std::min<int64_t>(std::ssize(bytes), tensors_[current_].bytes() - written_);
    file_->write(bytes.data(), count);
    written_ += count;
    bytes = bytes.subspan(count);
    close_full_tensors();
  }
}

void TensorWriter::close_full_tensors() {
  for (; current_ < tensors_.size() && written_ == tensors_[current_].bytes(); ++current_) {
    file_->write(std::string(round_up(written_, alignment_) - written_, '\0'));
    written_ = 0;
  }
}

void TensorWriter::finish() {
  if (current_ < tensors_.size()) throw std::logic_error("tensor " + tensors_[current_].name + " was not written");
  file_->commit();
}

}  // namespace lockstep
