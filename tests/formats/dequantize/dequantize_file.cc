// dequantize_file IN OUT: every tensor of a GGUF or safetensors model as F32, in a file of the other kind.

#include <cstdio>
#include <string_view>

#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "formats/tensor_writer.h"

namespace lockstep {
namespace {

std::vector<TensorInfo> as_f32(const TensorTable& tensors) {
  std::vector<TensorInfo> infos;
  for (const Tensor& tensor : tensors.all()) infos.push_back({tensor.name, DType::kF32, tensor.shape});
  return infos;
}

void write_values(const TensorTable& tensors, TensorWriter writer) {
  for (const Tensor& tensor : tensors.all()) {
    const std::vector<float> values = to_floats(tensors.at(tensor.name));
    writer.write({reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(float)});
  }
  writer.finish();
}

void convert(std::string_view in, std::string_view out) {
  if (in.ends_with(".gguf")) {
    const GgufFile model = open_gguf(in);
    write_values(model.tensors, TensorWriter::safetensors(out, as_f32(model.tensors)));
  } else {
    const TensorTable tensors = open_safetensors(in);
    write_values(tensors, TensorWriter::gguf(out, {}, as_f32(tensors)));
  }
}

}  // namespace
}  // namespace lockstep

int main(int count, char** arguments) {
  if (count != 3) return 2;
  try {
    lockstep::convert(arguments[1], arguments[2]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
