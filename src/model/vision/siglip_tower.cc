// The SigLIP tower of SmolVLM and Idefics3. It takes an image as square tiles, and then once more shrunk to one tile.
#include <algorithm>
#include <array>
#include <cmath>

#include "model/family.h"
#include "model/vision/tower.h"
#include "model/vision/vit.h"

namespace lockstep {
namespace {

constexpr std::array kModelTypes = std::to_array<std::string_view>({"idefics3", "smolvlm"});
constexpr std::array kPrefixes = std::to_array<std::string_view>({"vision_model.", "connector."});
constexpr int kUsualTiles = 4;  // along the longer side
constexpr int kLongestSide = 4096;

void set_tiles(int tile_side, int longest_side, TowerShape& shape) {
  shape.position_side = tile_side / shape.patch_size;
  const int side = shape.position_side / shape.group;
  if (side == 0 || shape.position_side % shape.group != 0) {
    fail("its tiles of {} patches a side do not form groups of {}", shape.position_side, shape.group);
  }
  shape.preprocessing.tile_side = tile_side;
  shape.preprocessing.longest_side = longest_side;
  shape.preprocessing.most_tokens = side * side;
}

void read_config(const Field& config, const Field& processor, TowerShape& shape) {
  const Field vision = config["vision_config"];
  vision["hidden_act"].expect(R"("gelu_pytorch_tanh")");
  vision["num_channels"].expect("3");
  shape.layers = vision["num_hidden_layers"].count(kMaxLayers, 12);
  shape.width = vision["hidden_size"].count(kMaxTowerWidth, 1152);
  shape.heads = vision["num_attention_heads"].count(kMaxHeads, 16);
  shape.head_size = shape.width / shape.heads;
  shape.mlp_width = vision["intermediate_size"].count(kMaxTowerWidth, 3072);
  shape.patch_size = vision["patch_size"].count(kMaxPatchSize, 32);
  shape.group = config["scale_factor"].count(kMaxPatchGroup, 2);
  shape.output_width = config["text_config"]["hidden_size"].count(kMaxWidth);
  shape.epsilon = static_cast<float>(vision["layer_norm_eps"].positive(1e-6));

  const int tile_side = vision["image_size"].count(kLongestSide, 224);
  processor["max_image_size"]["longest_edge"].expect(std::to_string(tile_side));
  set_tiles(tile_side, processor["size"]["longest_edge"].count(kLongestSide, kUsualTiles * tile_side), shape);
  shape.preprocessing.resampling = Resampling::kLanczos;
  shape.preprocessing.cuts_tiles = processor["do_image_splitting"].boolean_or(true);
  read_pixel_settings(processor, true, shape.preprocessing);
}

void read_gguf(const GgufFile& file, TowerShape& shape) {
  shape.group = gguf_count(file, "projector.scale_factor", kMaxPatchGroup);
  shape.epsilon = 1e-6F;  // The converter looks for it in the wrong place, and writes a default of its own.
  const int tile_side = gguf_count(file, "image_size", kLongestSide);
  set_tiles(tile_side, gguf_count(file, "preproc_image_size", kLongestSide, kUsualTiles * tile_side), shape);
  shape.preprocessing.resampling = Resampling::kLanczos;
  shape.preprocessing.cuts_tiles = true;
}

ImageTokenRules rules(const Decoder& /*decoder*/, const TowerShape& /*shape*/) { return {}; }

void limit_tokens(int most, TowerShape& shape) {
  Preprocessing& own = shape.preprocessing;
  const int tiles = (most > 0 ? most : kUsualImageTokens) / own.most_tokens - 1;
  const int along = std::max(1, static_cast<int>(std::sqrt(std::max(tiles, 0))));
  own.longest_side = std::min(own.longest_side, along * own.tile_side);
}

void build(TowerBuilder& builder) {
  const TowerShape& shape = builder.shape;
  const TowerName patch{"vision_model.embeddings.patch_embedding", "v.patch_embd"};
  const TensorId kernel = builder.tensor(patch + ".weight", {shape.width, 3, shape.patch_size, shape.patch_size});
  const MatrixId patches = builder.patch_matrix({kernel}, {builder.tensor(patch + ".bias", {shape.width})});
  const TensorId table = builder.tensor({"vision_model.embeddings.position_embedding.weight", "v.position_embd.weight"},
                                        {int64_t{shape.position_side} * shape.position_side, shape.width});
  Vit vit(builder, builder.embed_patches(patches, PositionTable::kSquare, shape.position_side, builder.vector(table)),
          0);
  for (int layer = 0; layer < shape.layers; ++layer) {
    const TowerName block{fmt::format("vision_model.encoder.layers.{}.", layer), fmt::format("v.blk.{}.", layer)};
    vit.add_layer(
        {.attention_norm = block + TowerName{"layer_norm1", "ln1"},
         .inputs = {block + TowerName{"self_attn.q_proj", "attn_q"}, block + TowerName{"self_attn.k_proj", "attn_k"},
                    block + TowerName{"self_attn.v_proj", "attn_v"}},
         .output = block + TowerName{"self_attn.out_proj", "attn_out"},
         .mlp_norm = block + TowerName{"layer_norm2", "ln2"},
         .up = block + TowerName{"mlp.fc1", "ffn_up"},
         .down = block + TowerName{"mlp.fc2", "ffn_down"}});
  }
  const int width = shape.width * shape.group * shape.group;
  const RowsId joined = builder.rows({.width = width, .are_tokens = true});
  const RowsId features = builder.rows({RowsKind::kFloat, shape.output_width, true});
  const Vit::Code normalize = vit.normalize({"vision_model.post_layernorm", "v.post_ln"}, shape.width, joined);
  const TowerName connector{"connector.modality_projection.proj", "mm.model.fc"};
  const MatrixId projection = builder.matrix(builder.linear(connector, shape.output_width, width, false));
  const auto connect = [=](const TowerPass& pass) {
    normalize(pass);
    pass.ops.project(pass[joined], pass[projection], pass[features]);
    pass.vision.keep_features(pass[features]);
  };
  builder.stage(connect, 0);
}

// The shorter side that keeps the aspect beside a longer one of that length, rounded as transformers rounds it.
int shorter_side(ImageSize image, int longer) {
  const double aspect = static_cast<double>(image.width) / image.height;
  return static_cast<int>(image.width >= image.height ? longer / aspect : longer * aspect);
}

ImageSize oriented_like(ImageSize image, int longer, int shorter) {
  return image.width >= image.height ? ImageSize{shorter, longer} : ImageSize{longer, shorter};
}

ImageLayout lay_out(const TowerShape& shape, ImageSize image) {
  const Preprocessing& own = shape.preprocessing;
  const std::string fence = "<fake_token_around_image>";
  const ImageSize tile{own.tile_side, own.tile_side};
  const int even = std::max(1, round_up(shorter_side(image, own.longest_side), 2));
  const ImageSize scaled = oriented_like(image, own.longest_side, even);
  ImageLayout layout{.resizes = {scaled}, .after = fence};
  std::string pending;
  if (own.cuts_tiles) {
    const int longer = round_up(std::max(scaled.height, scaled.width), own.tile_side);
    const ImageSize whole =
        oriented_like(scaled, longer, round_up(std::max(1, shorter_side(scaled, longer)), own.tile_side));
    layout.resizes.push_back(whole);
    for (int row = 0; whole != tile && row < whole.height / tile.height; ++row) {
      for (int column = 0; column < whole.width / tile.width; ++column) {
        layout.pictures.push_back({fmt::format("{}{}<row_{}_col_{}>", pending, fence, row + 1, column + 1), tile,
                                   ImageSize{row * tile.height, column * tile.width}});
        pending.clear();
      }
      pending = '\n';
    }
  }
  layout.pictures.push_back({pending + pending + fence + "<global-img>", tile});
  return layout;
}

}  // namespace

const TowerKind kSiglipTower{.name = "SigLIP",
                             .model_types = kModelTypes,
                             .prefixes = kPrefixes,
                             .projector = "idefics3",
                             .placeholder = "<image>",
                             .read_config = read_config,
                             .read_gguf = read_gguf,
                             .rules = rules,
                             .limit_tokens = limit_tokens,
                             .build = build,
                             .lay_out = lay_out};

}  // namespace lockstep
