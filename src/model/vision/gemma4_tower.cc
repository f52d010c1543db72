// Gemma 4's tower. It scales every image to a budget of tokens, and its layers are like those of the decoder.
#include <algorithm>
#include <array>
#include <cmath>

#include "model/family.h"
#include "model/vision/tower.h"

namespace lockstep {
namespace {

constexpr std::array kModelTypes = std::to_array<std::string_view>({"gemma4"});
constexpr std::array kPrefixes = std::to_array<std::string_view>({"vision_tower.", "embed_vision."});
constexpr std::array kBudgets = {70, 140, 280, 560, 1120};  // that the model was trained with
constexpr int kUsualBudget = 280;
constexpr float kRopeBase = 100;

// The tower itself takes the processor's values from 0..1 to -1..1.
void centre(PixelScale& scale) {
  for (int colour = 0; colour < 3; ++colour) {
    scale.deviation[colour] /= 2;
    scale.mean[colour] += scale.deviation[colour];
  }
}

void read_config(const Field& config, const Field& processor, TowerShape& shape) {
  const Field vision = config["vision_config"];
  vision["hidden_activation"].expect(R"("gelu_pytorch_tanh")");
  shape.layers = vision["num_hidden_layers"].count(kMaxLayers, 16);
  shape.width = vision["hidden_size"].count(kMaxTowerWidth, 768);
  shape.heads = vision["num_attention_heads"].count(kMaxHeads, 12);
  vision["num_key_value_heads"].expect(std::to_string(shape.heads));
  shape.head_size = vision["head_dim"].count(kMaxHeadSize, 64);
  shape.mlp_width = vision["intermediate_size"].count(kMaxTowerWidth, 3072);
  shape.patch_size = vision["patch_size"].count(kMaxPatchSize, 16);
  shape.group = vision["pooling_kernel_size"].count(kMaxPatchGroup, 3);
  shape.position_side = vision["position_embedding_size"].count(kMaxWidth, 10240);
  shape.output_width = config["text_config"]["hidden_size"].count(kMaxWidth);
  shape.epsilon = static_cast<float>(vision["rms_norm_eps"].positive(1e-6));
  shape.rope_base = static_cast<float>(vision["rope_parameters"]["rope_theta"].positive(kRopeBase));
  shape.standardizes = vision["standardize"].boolean_or(false);
  shape.clips = vision["use_clipped_linears"].boolean_or(false);

  Preprocessing& own = shape.preprocessing;
  own.pixels = {{0, 0, 0}, {255, 255, 255}};
  read_pixel_settings(processor, false, own);
  centre(own.pixels);
  own.most_tokens = processor["max_soft_tokens"].count(kBudgets.back(), kUsualBudget);
  processor["patch_size"].expect(std::to_string(shape.patch_size));
  processor["pooling_kernel_size"].expect(std::to_string(shape.group));
}

void read_gguf(const GgufFile& file, TowerShape& shape) {
  shape.head_size = gguf_extent(file, "v.blk.0.attn_q_norm.weight", 0);
  shape.group = gguf_count(file, "projector.scale_factor", kMaxPatchGroup, 3);
  shape.position_side = gguf_extent(file, "v.position_embd.weight", 1);
  shape.epsilon = static_cast<float>(file.metadata.get_real("clip.vision.attention.layer_norm_epsilon"));
  shape.rope_base = kRopeBase;
  shape.standardizes = file.tensors.contains("v.std_bias");
  shape.clips = file.tensors.contains("v.blk.0.attn_q.input_min");
  centre(shape.preprocessing.pixels);
  shape.preprocessing.most_tokens = kUsualBudget;
}

// The releases with embeddings for each layer are causal throughout, and GGUF does not record which are.
ImageTokenRules rules(const Decoder& decoder, const TowerShape& /*shape*/) {
  const Field& config = decoder.config;
  if (!config["model_type"].string().starts_with("gemma4")) fail("it is for a Gemma 4 model");
  const bool embeds_each_layer = config["hidden_size_per_layer_input"].integer_or(0) > 0;
  ImageTokenRules own{.two_way = decoder.gguf != nullptr
                                     ? !embeds_each_layer
                                     : config["use_bidirectional_attention"].string_or("") == "vision"};
  if (embeds_each_layer) own.stand_in = config["pad_token_id"].count_or(0);
  return own;
}

void limit_tokens(int most, TowerShape& shape) {
  if (most == 0) return;
  int& budget = shape.preprocessing.most_tokens;
  budget = most;
  for (const int trained : kBudgets) budget = trained <= most ? trained : budget;
}

class Layers {
 public:
  Layers(TowerBuilder& builder, RowsId residual, int side)
      : builder_(builder), rows_{.residual = residual}, side_(side), rotations_(builder.rotations(side)) {
    rows_.normalized = builder.rows({RowsKind::kNormalized, width_});
    rows_.projected = builder.rows({.width = 3 * heads_width_});
    rows_.mixed = builder.rows({.width = heads_width_});
    rows_.inner = builder.rows({.width = shape_.mlp_width, .padded_parts = 1});
    rows_.branch = builder.rows({RowsKind::kFloat, width_});
    if (!shape_.clips) return;
    rows_.clipped = builder.rows({.width = width_});
    rows_.gate_up = builder.rows({.width = 2 * shape_.mlp_width, .padded_parts = 2});
  }

  // Each layer ends by normalising for the next.
  void add_all(VectorId last_norm) {
    VectorId next = norm(0, {"input_layernorm", "ln1"});
    builder_.stage([next, rows = rows_, epsilon = shape_.epsilon](const TowerPass& pass) {
      pass.ops.normalize(pass[rows.residual], {&pass[next], epsilon}, pass[rows.normalized]);
    });
    for (int layer = 0; layer < shape_.layers; ++layer) {
      next = layer + 1 < shape_.layers ? norm(layer + 1, {"input_layernorm", "ln1"}) : last_norm;
      add_layer(layer, next);
    }
  }

 private:
  using Code = std::function<void(const TowerPass&)>;

  struct LayerRows {
    RowsId residual{}, normalized{}, projected{}, mixed{}, inner{}, branch{}, clipped{}, gate_up{};
  };

  static TowerName in_layer(int layer, const TowerName& name) {
    return TowerName{fmt::format("vision_tower.encoder.layers.{}.", layer), fmt::format("v.blk.{}.", layer)} + name;
  }

  VectorId norm(int layer, const TowerName& name, int size = 0, float twin_value = 1) {
    const TowerName weight = in_layer(layer, name) + ".weight";
    return builder_.vector(builder_.tensor(weight, {size > 0 ? size : width_}, around(twin_value)));
  }

  TensorId weight(const TowerName& name, int rows, int cols) {
    return builder_.tensor(name + TowerName{".linear.weight", ".weight"}, {rows, cols});
  }

  // Code for out = in * matrix^T between the matrix's bounds, by way of `clipped` and `result`.
  Code clipped_product(const TowerName& name, const TowerMatrix& weights, std::array<RowsId, 4> rows, int part) {
    const MatrixId matrix = builder_.matrix(weights);
    const auto bound = [&](const char* end, float twin_value) {
      return builder_.tensor(name + end, {}, {twin_value, twin_value});
    };
    const std::array bounds{bound(".input_min", -4), bound(".input_max", 4), bound(".output_min", -4),
                            bound(".output_max", 4)};
    return [=](const TowerPass& pass) {
      const auto [in, clipped, result, out] = rows;
      pass.vision.clamp(pass[in], pass[bounds[0]], pass[bounds[1]], pass[clipped], 0);
      pass.ops.project(pass[clipped], pass[matrix], pass[result]);
      pass.vision.clamp(pass[result], pass[bounds[2]], pass[bounds[3]], pass[out], part * pass[result].width);
    };
  }

  // Code that multiplies the normalised rows by several matrices: those of attention's inputs, or a gate and an up.
  Code widen(int layer, const std::vector<TowerName>& names, bool is_mlp) {
    TowerMatrix stacked{.pads_rows = is_mlp, .gated = is_mlp};
    std::vector<Code> products;
    for (const TowerName& name : names) {
      stacked.parts.push_back(weight(in_layer(layer, name), is_mlp ? shape_.mlp_width : heads_width_, width_));
      if (!shape_.clips) continue;
      products.push_back(clipped_product(in_layer(layer, name), {.parts = {stacked.parts.back()}, .pads_rows = is_mlp},
                                         {rows_.normalized, rows_.clipped, is_mlp ? rows_.inner : rows_.mixed,
                                          is_mlp ? rows_.gate_up : rows_.projected},
                                         static_cast<int>(products.size())));
    }
    if (shape_.clips) {
      return [=, rows = rows_](const TowerPass& pass) {
        for (const Code& product : products) product(pass);
        if (is_mlp) pass.vision.gelu(Gelu::kTanh, pass[rows.gate_up], pass[rows.inner]);
      };
    }
    return [=, matrix = builder_.matrix(stacked), rows = rows_](const TowerPass& pass) {
      if (is_mlp) return pass.ops.project_gated(pass[rows.normalized], pass[matrix], pass[rows.inner]);
      pass.ops.project(pass[rows.normalized], pass[matrix], pass[rows.projected]);
    };
  }

  // Code that ends a sublayer: its last matrix, the branch's norm, the sum and the next norm.
  Code join(const TowerName& name, RowsId in, int cols, VectorId branch_norm, VectorId next_norm) {
    const TowerMatrix weights{.parts = {weight(name, width_, cols)}};
    Code product;
    if (shape_.clips) {
      product = clipped_product(name, weights, {in, in, rows_.branch, rows_.branch}, 0);
    } else {
      product = [in, matrix = builder_.matrix(weights), out = rows_.branch](const TowerPass& pass) {
        pass.ops.project(pass[in], pass[matrix], pass[out]);
      };
    }
    return [=, rows = rows_, epsilon = shape_.epsilon](const TowerPass& pass) {
      product(pass);
      pass.ops.add_branch(pass[rows.branch], {&pass[branch_norm], epsilon}, pass[rows.residual], 1,
                          {&pass[next_norm], epsilon}, pass[rows.normalized]);
    };
  }

  Code attend(int layer) {
    const int size = shape_.head_size;
    const VectorId query =
        norm(layer, {"self_attn.q_norm", "attn_q_norm"}, size, 2 / std::sqrt(static_cast<float>(size)));
    const VectorId key = norm(layer, {"self_attn.k_norm", "attn_k_norm"}, size);
    return
        [query, key, value = value_norm_, rows = rows_, epsilon = shape_.epsilon, rotations = rotations_, side = side_,
         shape = PatchAttentionShape{shape_.heads, size, 1, PatchRope::kHalves}](const TowerPass& pass) {
          const std::array norms{Norm{&pass[query], epsilon}, Norm{&pass[key], epsilon}, Norm{&pass[value], epsilon}};
          pass.vision.attend(pass[rows.projected], pass.grid, {shape, norms, &pass[rotations], side}, pass[rows.mixed]);
        };
  }

  void add_layer(int layer, VectorId next_norm) {
    const VectorId after_attention = norm(layer, {"post_attention_layernorm", "attn_post_norm"});
    const VectorId before_mlp = norm(layer, {"pre_feedforward_layernorm", "ln2"});
    const VectorId after_mlp = norm(layer, {"post_feedforward_layernorm", "ffn_post_norm"});
    const std::array codes{
        widen(layer, {{"self_attn.q_proj", "attn_q"}, {"self_attn.k_proj", "attn_k"}, {"self_attn.v_proj", "attn_v"}},
              false),
        attend(layer),
        join(in_layer(layer, {"self_attn.o_proj", "attn_out"}), rows_.mixed, heads_width_, after_attention, before_mlp),
        widen(layer, {{"mlp.gate_proj", "ffn_gate"}, {"mlp.up_proj", "ffn_up"}}, true),
        join(in_layer(layer, {"mlp.down_proj", "ffn_down"}), rows_.inner, shape_.mlp_width, after_mlp, next_norm)};
    builder_.stage([codes](const TowerPass& pass) {
      for (const Code& code : codes) code(pass);
    });
  }

  TowerBuilder& builder_;
  const TowerShape& shape_ = builder_.shape;
  const int width_ = shape_.width;
  const int heads_width_ = shape_.heads * shape_.head_size;
  LayerRows rows_;
  const int side_;
  const VectorId rotations_;
  const VectorId value_norm_ = builder_.constant(std::vector(shape_.head_size, 1.0F));
};

// Only the first `side` rows of each half of the table are ever used.
RowsId embed(TowerBuilder& builder, int side) {
  const TowerShape& shape = builder.shape;
  const TowerName name{"vision_tower.patch_embedder.input_proj", "v.patch_embd"};
  const int size = shape.patch_size;
  const MatrixId patches =
      builder.layout == Layout::kGguf
          ? builder.patch_matrix({builder.tensor(name + ".weight", {shape.width, 3, size, size})}, {})
          : builder.matrix(builder.linear(name, shape.width, 3 * size * size, false));
  const TensorId table =
      builder.tensor({"vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"},
                     {2, shape.position_side, shape.width});
  const int64_t half = int64_t{side} * shape.width;
  const auto shorten = [half](const std::vector<std::vector<float>>& tensors) {
    const std::vector<float>& whole = tensors[0];
    std::vector<float> used(whole.begin(), whole.begin() + half);
    used.insert(used.end(), whole.begin() + std::ssize(whole) / 2, whole.begin() + std::ssize(whole) / 2 + half);
    return used;
  };
  return builder.embed_patches(patches, PositionTable::kAxes, side, builder.vector({{table}, 2 * half, shorten}));
}

// The scale and the bias of a pool that gives (the mean * the root of the width - std_bias) * std_scale.
std::array<VectorId, 2> pool_terms(TowerBuilder& builder) {
  const int width = builder.shape.width;
  const auto factor = static_cast<float>(std::sqrt(width) / (builder.shape.group * builder.shape.group));
  if (!builder.shape.standardizes) {
    return {builder.constant(std::vector(width, factor)), builder.constant(std::vector(width, 0.0F))};
  }
  const TowerName prefix{"vision_tower.", "v."};
  const std::vector terms{builder.tensor(prefix + "std_scale", {width}, around(1)),
                          builder.tensor(prefix + "std_bias", {width})};
  const auto scale = [factor](std::vector<std::vector<float>> tensors) {
    for (float& value : tensors[0]) value *= factor;
    return tensors[0];
  };
  const auto bias = [](std::vector<std::vector<float>> tensors) {
    for (size_t i = 0; i < tensors[0].size(); ++i) tensors[0][i] *= -tensors[1][i];
    return tensors[0];
  };
  return {builder.vector({terms, width, scale}), builder.vector({terms, width, bias})};
}

void build(TowerBuilder& builder) {
  const TowerShape& shape = builder.shape;
  const int side = shape.preprocessing.most_tokens * shape.group;
  if (side > shape.position_side) fail("its {} positions are too few for its budget of tokens", shape.position_side);
  const RowsId residual = embed(builder, side);
  const VectorId ones = builder.constant(std::vector(shape.width, 1.0F));
  Layers(builder, residual, side).add_all(ones);

  const std::array terms = pool_terms(builder);
  const TowerName name{"embed_vision.embedding_projection", "mm.input_projection"};
  const MatrixId projection = builder.matrix(builder.linear(name, shape.output_width, shape.width, false));
  const RowsId pooled = builder.rows({RowsKind::kFloat, shape.width, true});
  const RowsId normalized = builder.rows({RowsKind::kNormalized, shape.width, true});
  const RowsId features = builder.rows({RowsKind::kFloat, shape.output_width, true});
  const auto finish = [=, count = shape.group * shape.group, epsilon = shape.epsilon](const TowerPass& pass) {
    pass.vision.pool(pass[residual], count, pass[terms[0]], pass[terms[1]], pass[pooled]);
    pass.ops.normalize(pass[pooled], {&pass[ones], epsilon}, pass[normalized]);
    pass.ops.project(pass[normalized], pass[projection], pass[features]);
    pass.vision.keep_features(pass[features]);
  };
  builder.stage(finish, 0);
}

ImageLayout lay_out(const TowerShape& shape, ImageSize image) {
  const int budget = shape.preprocessing.most_tokens;
  const int side = shape.token_side();
  const double scale = std::sqrt(1.0 * budget * side * side / (static_cast<double>(image.height) * image.width));
  auto rows = static_cast<int>(scale * image.height / side);
  auto columns = static_cast<int>(scale * image.width / side);
  if (rows == 0 || columns == 0) {
    rows = std::clamp(image.height / image.width, 1, budget);
    columns = std::clamp(image.width / image.height, 1, budget);
  }
  return {.pictures = {{"<|image>", {rows * side, columns * side}}}, .after = "<image|>"};
}

}  // namespace

const TowerKind kGemma4Tower{.name = "Gemma 4",
                             .model_types = kModelTypes,
                             .prefixes = kPrefixes,
                             .projector = "gemma4v",
                             .placeholder = "<|image|>",
                             .read_config = read_config,
                             .read_gguf = read_gguf,
                             .rules = rules,
                             .limit_tokens = limit_tokens,
                             .build = build,
                             .lay_out = lay_out};

}  // namespace lockstep
