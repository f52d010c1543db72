// The tower of Qwen3-VL, Qwen3.5 and Qwen4. It takes an image whole, at about its own size.
#include <algorithm>
#include <array>
#include <cmath>

#include "model/family.h"
#include "model/vision/tower.h"
#include "model/vision/vit.h"

namespace lockstep {
namespace {

constexpr std::array kModelTypes = std::to_array<std::string_view>(
    {"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"});
constexpr std::array kPrefixes = std::to_array<std::string_view>({"visual."});
constexpr int kLeastTokens = 64;  // of the released processors
constexpr int kMostTokens = 16384;
constexpr int kMostAspect = 200;
constexpr float kRopeBase = 10000;

void set_positions(int count, TowerShape& shape) {
  shape.position_side = static_cast<int>(std::lround(std::sqrt(count)));
  if (shape.position_side * shape.position_side != count) fail("its {} positions do not form a square", count);
}

int64_t pixels_of(int tokens, const TowerShape& shape) {
  return int64_t{tokens} * shape.token_side() * shape.token_side();
}

void read_config(const Field& config, const Field& processor, TowerShape& shape) {
  const Field vision = config["vision_config"];
  vision["hidden_act"].expect(R"("gelu_pytorch_tanh")");
  vision["in_channels"].expect("3");
  vision["rope_parameters"]["rope_type"].expect(R"("axial")");
  shape.layers = vision["depth"].count(kMaxLayers, 27);
  shape.width = vision["hidden_size"].count(kMaxTowerWidth, 1152);
  shape.heads = vision["num_heads"].count(kMaxHeads, 16);
  shape.head_size = shape.width / shape.heads;
  shape.mlp_width = vision["intermediate_size"].count(kMaxTowerWidth, 4304);
  shape.patch_size = vision["patch_size"].count(kMaxPatchSize, 16);
  shape.group = vision["spatial_merge_size"].count(kMaxPatchGroup, 2);
  shape.frames = vision["temporal_patch_size"].count(kMaxPatchGroup, 2);
  shape.output_width = vision["out_hidden_size"].count(kMaxWidth);
  shape.epsilon = 1e-6F;
  shape.rope_base = static_cast<float>(vision["rope_parameters"]["rope_theta"].positive(kRopeBase));
  set_positions(vision["num_position_embeddings"].count(kMaxWidth, 2304), shape);
  if (config["model_type"].string().starts_with("qwen3_vl")) {
    const Field layers = vision["deepstack_visual_indexes"];
    shape.deepstack = layers ? layers.integers() : std::vector{8, 16, 24};
  }

  Preprocessing& own = shape.preprocessing;
  read_pixel_settings(processor, true, own);
  const auto area = [&](const char* key, const char* size_key, int usual_tokens) {
    const Field given = processor[key].otherwise(processor["size"][size_key]);
    return given ? given.count(INT32_MAX) : pixels_of(usual_tokens, shape);
  };
  own.least_pixels = area("min_pixels", "shortest_edge", kLeastTokens);
  own.most_pixels = area("max_pixels", "longest_edge", kMostTokens);
  processor["patch_size"].expect(std::to_string(shape.patch_size));
  processor["merge_size"].expect(std::to_string(shape.group));
}

void read_gguf(const GgufFile& file, TowerShape& shape) {
  shape.group = gguf_count(file, "spatial_merge_size", kMaxPatchGroup, 2);
  shape.frames = 2;
  shape.epsilon = 1e-6F;  // The file has the decoder's.
  shape.rope_base = kRopeBase;
  set_positions(gguf_extent(file, "v.position_embd.weight", 0), shape);
  const std::span is_deepstack = file.metadata.integers("clip.vision.is_deepstack_layers");
  for (int layer = 0; layer < std::ssize(is_deepstack); ++layer) {
    if (is_deepstack[layer] != 0) shape.deepstack.push_back(layer);
  }
  const auto area = [&](const char* key, int usual_tokens) {
    const int given = gguf_count(file, key, INT32_MAX, INT32_MAX);
    return given < INT32_MAX ? given : pixels_of(usual_tokens, shape);
  };
  shape.preprocessing.least_pixels = area("image_min_pixels", kLeastTokens);
  shape.preprocessing.most_pixels = area("image_max_pixels", kMostTokens);
}

// Of the rotary pairs, 1, 4, 7... turn by the height and 2, 5, 8... by the width, until each axis has had its number.
ImageTokenRules rules(const Decoder& decoder, const TowerShape& shape) {
  std::vector<int> sections;
  if (decoder.gguf != nullptr) {
    const std::string architecture = decoder.gguf->find_string("general.architecture").value_or("");
    if (!architecture.starts_with("qwen")) fail("it is for a Qwen model");
    const std::span stated = decoder.gguf->integers(architecture + ".rope.dimension_sections");
    if (stated.empty()) fail("the model has no M-RoPE");
    sections.assign(stated.begin(), stated.end());
  } else {
    const Field rope = decoder.config[decoder.config["rope_scaling"].is_set() ? "rope_scaling" : "rope_parameters"];
    sections = rope["mrope_section"].integers();
    if (sections.empty()) sections = shape.deepstack.empty() ? std::vector{11, 11, 10} : std::vector{24, 20, 20};
  }
  if (decoder.rotary_pairs == 0) return {};  // a twin that ends before its first attention layer
  sections.resize(3);
  const int heights = std::clamp(sections[1], 0, (decoder.rotary_pairs + 1) / 3);
  const int widths = std::clamp(sections[2], 0, decoder.rotary_pairs / 3);
  if (heights == 0 || heights < widths || heights > widths + 1) {
    fail("M-RoPE with {} pairs for the height and {} for the width is not supported", heights, widths);
  }
  return {.spatial_pairs = 2 * heights + widths};
}

void limit_tokens(int most, TowerShape& shape) {
  Preprocessing& own = shape.preprocessing;
  const int64_t area = pixels_of(1, shape);
  const int limit = most > 0 ? most : kUsualImageTokens;
  own.most_pixels = std::clamp(own.most_pixels, area, area * limit);
  own.least_pixels = std::min(own.least_pixels, own.most_pixels);
  // Both sides of a small image are rounded up, which may take it beyond the processor's own maximum.
  const double least = static_cast<double>(own.least_pixels) / static_cast<double>(area);
  const auto grown = static_cast<int64_t>((std::sqrt(least * kMostAspect) + 1) * (std::sqrt(least / kMostAspect) + 1));
  own.most_tokens = static_cast<int>(std::min<int64_t>(limit, std::max(own.most_pixels / area, grown)));
}

// The norm covers one patch, or for deepstack all of a token's.
void add_merger(TowerBuilder& builder, Vit& vit, const std::array<TowerName, 3>& names, int part,
                const std::array<RowsId, 3>& rows) {
  const TowerShape& shape = builder.shape;
  const int width = shape.width * shape.group * shape.group;
  const Vit::Code normalize = vit.normalize(names[0], part == 0 ? shape.width : width, rows[0]);
  const MatrixId first = builder.matrix(builder.linear(names[1], width, width, true));
  const MatrixId second = builder.matrix(builder.linear(names[2], shape.output_width, width, true));
  const auto merge = [=](const TowerPass& pass) {
    const auto [joined, inner, features] = rows;
    normalize(pass);
    pass.ops.project(pass[joined], pass[first], pass[inner]);
    pass.vision.gelu(Gelu::kExact, pass[inner], pass[inner]);
    pass.ops.project(pass[inner], pass[second], pass[features]);
    pass.vision.keep_features(pass[features]);
  };
  builder.stage(merge, part);
}

RowsId embed(TowerBuilder& builder) {
  const TowerShape& shape = builder.shape;
  const TowerName name{"visual.patch_embed.proj", "v.patch_embd"};
  const int side = shape.patch_size;
  std::vector<TensorId> kernels;
  if (builder.layout == Layout::kGguf) {
    for (const char* frame : {".weight", ".weight.1"}) {
      kernels.push_back(builder.tensor(name + frame, {shape.width, 3, side, side}));
    }
  } else {
    kernels = {builder.tensor(name + ".weight", {shape.width, 3, shape.frames, side, side})};
  }
  const MatrixId patches = builder.patch_matrix(kernels, {builder.tensor(name + ".bias", {shape.width})});
  const TensorId table = builder.tensor({"visual.pos_embed.weight", "v.position_embd.weight"},
                                        {int64_t{shape.position_side} * shape.position_side, shape.width});
  return builder.embed_patches(patches, PositionTable::kSquare, shape.position_side, builder.vector(table));
}

void build(TowerBuilder& builder) {
  const TowerShape& shape = builder.shape;
  Vit vit(builder, embed(builder), shape.preprocessing.most_tokens * shape.group);
  const TowerRows joined{.width = shape.width * shape.group * shape.group, .are_tokens = true};
  const std::array rows{builder.rows(joined), builder.rows(joined),
                        builder.rows({RowsKind::kFloat, shape.output_width, true})};
  int part = 0;
  for (int layer = 0; layer < shape.layers; ++layer) {
    const TowerName block{fmt::format("visual.blocks.{}.", layer), fmt::format("v.blk.{}.", layer)};
    vit.add_layer({.attention_norm = block + TowerName{"norm1", "ln1"},
                   .inputs = {block + TowerName{"attn.qkv", "attn_qkv"}},
                   .output = block + TowerName{"attn.proj", "attn_out"},
                   .mlp_norm = block + TowerName{"norm2", "ln2"},
                   .up = block + TowerName{"mlp.linear_fc1", "ffn_up"},
                   .down = block + TowerName{"mlp.linear_fc2", "ffn_down"}});
    const auto listed = std::ranges::find(shape.deepstack, layer);
    if (listed == shape.deepstack.end()) continue;
    const TowerName own{fmt::format("visual.deepstack_merger_list.{}.", listed - shape.deepstack.begin()),
                        fmt::format("v.deepstack.{}.", layer)};
    add_merger(builder, vit, {own + "norm", own + TowerName{"linear_fc1", "fc1"}, own + TowerName{"linear_fc2", "fc2"}},
               ++part, rows);
  }
  if (part != std::ssize(shape.deepstack)) fail("its deepstack names layers that it does not have");
  add_merger(builder, vit,
             {TowerName{"visual.merger.norm", "v.post_ln"}, TowerName{"visual.merger.linear_fc1", "mm.0"},
              TowerName{"visual.merger.linear_fc2", "mm.2"}},
             0, rows);
}

ImageLayout lay_out(const TowerShape& shape, ImageSize image) {
  if (std::max(image.height, image.width) > int64_t{kMostAspect} * std::min(image.height, image.width)) {
    fail<UsageError>("one of its sides is more than {} times the other", kMostAspect);
  }
  const Preprocessing& own = shape.preprocessing;
  const double side = shape.token_side();
  const double area = static_cast<double>(image.height) * image.width;
  double rows = std::nearbyint(image.height / side);
  double columns = std::nearbyint(image.width / side);
  if (rows * columns * side * side > static_cast<double>(own.most_pixels)) {
    const double shrink = std::sqrt(area / static_cast<double>(own.most_pixels));
    rows = std::max(1.0, std::floor(image.height / shrink / side));
    columns = std::max(1.0, std::floor(image.width / shrink / side));
  } else if (rows * columns * side * side < static_cast<double>(own.least_pixels)) {
    const double growth = std::sqrt(static_cast<double>(own.least_pixels) / area);
    rows = std::ceil(image.height * growth / side);
    columns = std::ceil(image.width * growth / side);
  }
  // Under a low limit, rounding up can pass it.
  while (rows * columns > own.most_tokens) --(rows > columns ? rows : columns);
  return {.pictures = {{.size = {static_cast<int>(rows * side), static_cast<int>(columns * side)}}}};
}

}  // namespace

const TowerKind kQwenTower{.name = "Qwen",
                           .model_types = kModelTypes,
                           .prefixes = kPrefixes,
                           .projector = "qwen3vl_merger",
                           .placeholder = "<|image_pad|>",
                           .read_config = read_config,
                           .read_gguf = read_gguf,
                           .rules = rules,
                           .limit_tokens = limit_tokens,
                           .build = build,
                           .lay_out = lay_out};

}  // namespace lockstep
