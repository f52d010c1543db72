#include "model/memory_plan.h"

#include <algorithm>
#include <deque>

#include "base/host_limits.h"
#include "base/scratch_file.h"
#include "base/strings.h"
#include "base/units.h"
#include "model/cost.h"
#include "model/family.h"
#include "model/programs.h"
#include "model/vision/loaded_tower.h"

namespace lockstep {
namespace {

constexpr int kMostSequences = 256;
// A GPU runs more, where each has room for kLeastTokensEach.
constexpr int kMostSequencesOnDevice = 1024;
constexpr int kLeastTokensEach = 1024;
constexpr int kLeastContext = 256;
constexpr int kLeastStepRows = 64;
constexpr int kSpareSlots = 16;  // for checkpoints, beyond one for each sequence
constexpr int64_t kMostPages = 1 << 22;
// Left free for the allocator's rounding, recorded graphs and the rest of the program.
constexpr int64_t kMostReserve = int64_t{3} << 29;
// Slots and pages are balanced for sequences of this length.
constexpr int kUsualTokens = 4096;

class Planner {
 public:
  Planner(const Model& model, const Capabilities& backend, const LoadOptions& options, const Placement& placement)
      : model_(model),
        description_(model.description),
        backend_(backend),
        options_(options),
        placement_(placement),
        info_(backend.info()) {}

  MemoryPlan measure() {
    plan_.stage = placement_.stage;
    plan_.draft_head = options_.draft_head && description_.draft && plan_.stage.is_last();
    blueprint_ = make_blueprint(description_, plan_.draft_head, plan_.stage);
    plan_.shape = blueprint_.cache;
    plan_.shape.kv_type = options_.kv_type;
    if (options_.kv_type != KvType::k16Bit && !plan_.shape.latent_layers.empty()) {
      fail<UsageError>("{} caches small latents, which stay in 16 bits; leave out --kv-cache",
                       description_.family->name);
    }
    if (options_.kv_type != KvType::k16Bit && !plan_.shape.indexed_layers.empty()) {
      fail<UsageError>("{} reads only some of its keys and values, which stay in 16 bits; leave out --kv-cache",
                       description_.family->name);
    }
    measure_weights();
    if (model_.tower) add_vision(*model_.tower);
    if (options_.enable_lora) measure_adapters();
    plan_.page_bytes = plan_.shape.has_pages() ? backend_.page_bytes(plan_.shape) : 0;
    plan_.slot_bytes = plan_.shape.has_slots() ? backend_.slot_bytes(plan_.shape) : 0;
    return plan_;
  }

  MemoryPlan plan() {
    measure();
    measure_free_memory();
    if (info_.has_own_memory && !expert_layers_.empty()) fit_experts();
    choose_step_rows();
    if (room() < least_cache_bytes()) refuse();
    size_cache();
    if (options_.max_sequences == 0) fit_places();
    size_host_tier();
    if (plan_.resident_experts > 0) place_spare_experts();
    return plan_;
  }

 private:
  // Refuses what the back end cannot run, whose sizes it may not know.
  void measure_weights() {
    Needs needs{.hidden = description_.hidden,
                .vocabulary = description_.vocabulary,
                .cache = plan_.shape,
                .draft_head = plan_.draft_head,
                .hyper_connections = blueprint_.hyper_connections};
    std::deque<MatrixSource> matrices;
    for (const WeightRecipe& recipe : blueprint_.weights) {
      if (const auto* matrix = std::get_if<Recipe<MatrixSource>>(&recipe)) {
        needs.matrices.push_back(&matrices.emplace_back((*matrix)(*model_.weights)));
      } else if (const auto* experts = std::get_if<Recipe<ExpertsSource>>(&recipe)) {
        expert_layers_.push_back((*experts)(*model_.weights));
      } else if (const auto* grouped = std::get_if<GroupedRecipe>(&recipe)) {
        needs.groups.push_back(grouped->shape);
      } else if (const auto* vector = std::get_if<VectorRecipe>(&recipe)) {
        plan_.weight_bytes += vector->size * int64_t{sizeof(float)};
      }
    }
    for (const ExpertsSource& layer : expert_layers_) needs.experts.push_back(&layer);
    if (const Support support = backend_.supports(needs); !support) {
      fail("{} cannot run on the {} back end: {}{}", model_.name, info_.name, support.obstacle,
           info_.has_own_memory ? "; use --device cpu" : "");
    }
    for (const MatrixSource& source : matrices) plan_.weight_bytes += backend_.matrix_bytes(source);
    for (const GroupShape& shape : needs.groups) plan_.weight_bytes += backend_.grouped_bytes(shape);
    for (const ExpertsSource& layer : expert_layers_) plan_.weight_bytes += backend_.experts_bytes(layer);
  }

  void add_vision(const Tower& tower) {
    const ImageTokenRules& rules = tower.shape.rules;
    for (AttentionShape& layer : plan_.shape.attention_layers) layer.spatial_pairs = rules.spatial_pairs;
    for (IndexedShape& layer : plan_.shape.indexed_layers) layer.attention.spatial_pairs = rules.spatial_pairs;
    if (rules.two_way) least_step_rows_ = tower.shape.preprocessing.most_tokens;
    if (!plan_.stage.is_first()) return;
    const TowerBytes bytes = measure_tower(tower, backend_);
    plan_.weight_bytes += bytes.weights;
    tower_rows_bytes_ = bytes.rows;
  }

  void measure_adapters() {
    plan_.adapters = options_.max_loras > 0 ? options_.max_loras : kUsualAdapters;
    plan_.adapter_rank = options_.max_lora_rank > 0 ? options_.max_lora_rank : kUsualAdapterRank;
    for (const AdaptableMatrix& matrix : blueprint_.adaptable) {
      adapter_shapes_.push_back(matrix.shape(plan_.adapters, plan_.adapter_rank));
      plan_.adapter_bytes += backend_.adapters_bytes(adapter_shapes_.back());
    }
  }

  void measure_free_memory() {
    int64_t free = backend_.free_bytes();
    free = (free - std::min(free / 16, kMostReserve)) / placement_.on_device;
    // A twin's generated weights stay in host memory beside the back end's packing of them, outside --memory-limit.
    const int64_t twin =
        model_.is_twin() && !info_.has_own_memory ? stored_weight_bytes(model_) / placement_.stages : 0;
    const int64_t limit = ceil_div<int64_t>(options_.memory_limit, placement_.on_device);
    is_limited_ = limit > 0 && limit < std::max(free - twin, std::min(free, plan_.weight_bytes));
    plan_.free_bytes = is_limited_ ? limit : free;
    plan_.twin_bytes = is_limited_ ? 0 : twin;
  }

  void set_step_rows(int rows) {
    plan_.step_rows = rows = std::max(rows, least_step_rows_);
    int64_t experts = 0;
    for (const ExpertsSource& layer : expert_layers_) {
      experts = std::max(experts, backend_.experts_workspace_bytes(layer, rows));
    }
    int64_t adapters = 0;
    for (const AdapterShape& shape : adapter_shapes_) {
      adapters = std::max(adapters, backend_.adapters_workspace_bytes(shape, rows));
    }
    plan_.working_bytes = backend_.workspace_bytes(plan_.shape, rows) + experts + adapters + tower_rows_bytes_;
    plan_.head_tile = std::min(rows, info_.head_tile);
    for (const RowsSpec& spec : blueprint_.rows) {
      plan_.working_bytes += backend_.rows_bytes(spec.kind, spec.count(rows, plan_.head_tile, places_), spec.width);
    }
  }

  void set_places(int places) {
    places_ = places;
    set_step_rows(plan_.step_rows);
  }

  // Each sequence needs working memory too, most of it for its token counts. That comes out of the cache, which decides
  // the number of sequences in turn, and may take an eighth of what the cache can spare.
  void fit_places() {
    const int64_t spare = (room() - least_cache_bytes()) / 8;
    const int64_t for_one = plan_.working_bytes;
    set_places(plan_.max_sequences);
    if (const int64_t needed = plan_.working_bytes - for_one; needed > spare) {
      set_places(1 + static_cast<int>((places_ - 1) * spare / needed));
    }
    size_cache();
    plan_.max_sequences = std::min(plan_.max_sequences, places_);
    set_places(plan_.max_sequences);
  }

  void set_resident_experts(int resident) {
    plan_.resident_experts = resident;
    for (ExpertsSource& layer : expert_layers_) {
      plan_.weight_bytes -= backend_.experts_bytes(layer);
      layer.resident = resident;
      plan_.weight_bytes += backend_.experts_bytes(layer);
    }
    set_step_rows(options_.step_rows > 0 ? options_.step_rows : info_.preferred_step_rows);
  }

  // Leaves experts in host memory if they would crowd out the cache, and keeps as many on the device as fit.
  void fit_experts() {
    set_resident_experts(0);
    if (room() >= least_cache_bytes()) return;
    const int64_t cache = std::max(least_cache_bytes(), options_.context > 0 ? 0 : plan_.free_bytes / 8);
    int fits = 1;
    for (int too_many = expert_layers_[0].shape.experts; too_many - fits > 1;) {
      const int middle = (fits + too_many) / 2;
      set_resident_experts(middle);
      (room() >= cache ? fits : too_many) = middle;
    }
    set_resident_experts(fits);
  }

  // Pinned memory cannot be swapped out, so some of the host's must stay free.
  void place_spare_experts() {
    int64_t bytes = 0;
    for (ExpertsSource layer : expert_layers_) {
      layer.resident = 0;
      bytes += backend_.experts_bytes(layer);
    }
    int64_t host = available_host_bytes();
    if (model_.is_twin()) host -= stored_weight_bytes(model_);
    host = host / placement_.stages - options_.host_cache_bytes;
    host -= host / 8;
    plan_.experts_from_disk =
        bytes > host || (options_.pinned_limit > 0 && bytes > options_.pinned_limit / placement_.stages);
    if (!plan_.experts_from_disk) return;
    try {
      require_scratch_room(scratch_folder(), bytes);
    } catch (const Error& error) {
      throw DoesNotFit(
          fmt::format("the experts of {} fit neither the GPU nor pinned host memory, so they need a file: {}",
                      model_.name, error.what()),
          plan_);
    }
  }

  // Shorter steps are slower, but better than a cache too small to use.
  void choose_step_rows() {
    if (options_.step_rows > 0) return set_step_rows(options_.step_rows);
    const int least = std::max({kLeastStepRows, least_step_rows_, options_.max_sequences});
    set_step_rows(std::max(info_.preferred_step_rows, least));
    // With experts in host memory, each further step of a prompt would fetch most of them again.
    const auto wanted = [&] {
      return std::max(least_cache_bytes(), plan_.resident_experts > 0 ? 0 : plan_.working_bytes);
    };
    while (plan_.step_rows > least && room() < wanted()) {
      set_step_rows(std::max(plan_.step_rows / 2, least));
    }
    if (info_.has_own_memory && plan_.resident_experts == 0) enlarge_steps();
  }

  // Larger steps read the weights less often. They may take a sixteenth of the cache's room, if there are enough
  // sequences or a long enough context to fill them. A dense model gains about 1% from a second doubling, which
  // would not be worth the wait between tokens.
  void enlarge_steps() {
    const int64_t useful = std::max<int64_t>(wanted_context() / 2, int64_t{2} * kPageTokens * wanted_sequences());
    const int64_t growth = expert_layers_.empty() ? 2 : 4;
    const int64_t most = std::min(useful, growth * info_.preferred_step_rows);
    const int64_t least_room = std::max(least_cache_bytes(), room() - room() / 16);
    while (2 * plan_.step_rows <= most) {
      set_step_rows(2 * plan_.step_rows);
      if (room() < least_room) return set_step_rows(plan_.step_rows / 2);
    }
  }

  int64_t room() const {
    return plan_.free_bytes - plan_.twin_bytes - plan_.weight_bytes - plan_.adapter_bytes - plan_.working_bytes;
  }
  int wanted_context() const { return options_.context > 0 ? options_.context : description_.trained_context; }
  int wanted_sequences() const {
    if (options_.max_sequences > 0) return options_.max_sequences;
    return info_.has_own_memory ? kMostSequencesOnDevice : kMostSequences;
  }
  int least_context() const {
    return options_.context > 0 ? options_.context : std::min(kLeastContext, wanted_context());
  }
  int least_sequences() const { return std::max(options_.max_sequences, 1); }
  int least_pages() const {
    return options_.pages > 0 ? options_.pages : std::max(ceil_div(least_context(), kPageTokens), least_sequences());
  }
  int least_slots() const { return options_.slots > 0 ? options_.slots : least_sequences(); }
  int64_t pages_bytes(int tokens) const {
    return ceil_div(std::min(tokens, wanted_context()), kPageTokens) * plan_.page_bytes;
  }
  int64_t least_cache_bytes() const { return least_pages() * plan_.page_bytes + least_slots() * plan_.slot_bytes; }

  [[noreturn]] void refuse() const {
    MemoryPlan smallest = plan_;
    smallest.context = least_context();
    smallest.max_sequences = least_sequences();
    smallest.capacity = {.pages = plan_.page_bytes > 0 ? least_pages() : 0,
                         .slots = plan_.slot_bytes > 0 ? least_slots() : 0};
    const int64_t smallest_cache = kLeastContext / kPageTokens * plan_.page_bytes + plan_.slot_bytes;
    std::vector<std::string> remedies;
    if (room() >= smallest_cache) {
      if (options_.context > kLeastContext && plan_.page_bytes > 0) remedies.emplace_back("lower --context");
      if (options_.max_sequences > 1) remedies.emplace_back("lower --max-sequences");
    }
    if (room() + plan_.adapter_bytes >= least_cache_bytes())
      remedies.emplace_back("lower --max-loras or --max-lora-rank");
    if (is_limited_) remedies.emplace_back("raise --memory-limit");
    if (remedies.empty()) {
      remedies.emplace_back(info_.has_own_memory ? "use --device cpu" : "use a GPU with --device cuda");
      remedies.emplace_back("choose a smaller quantisation");
    }
    std::string others =
        plan_.twin_bytes > 0 ? format_bytes(plan_.twin_bytes) + " for the twin's generated copy, " : "";
    if (plan_.adapters > 0) others += format_bytes(plan_.adapter_bytes) + " for adapters, ";
    const std::string message = fmt::format(
        "{} does not fit: it needs {} bytes ({} of weights, {}{} of working memory, and {} of cache for a context of "
        "{} "
        "and {} at once), but {} bytes ({}) are free on the {} back end; {}",
        model_.name, smallest.total_bytes(), format_bytes(plan_.weight_bytes), others,
        format_bytes(plan_.working_bytes), format_bytes(least_cache_bytes()), least_context(), least_sequences(),
        plan_.free_bytes, format_bytes(plan_.free_bytes), info_.name, join(remedies, " or "));
    throw DoesNotFit(message, std::move(smallest));
  }

  // What slots may take of a pool that they share with pages: two fifths, or more where a usual sequence and its half
  // of a checkpoint need more, as long as the pages still hold the whole context.
  int64_t slot_share(int64_t pool) const {
    if (plan_.page_bytes == 0) return pool;
    const double slots = 1.5 * static_cast<double>(plan_.slot_bytes);
    const auto pages = static_cast<double>(pages_bytes(kUsualTokens));
    const auto balanced = static_cast<int64_t>(static_cast<double>(pool) * slots / (slots + pages));
    return std::max(pool / 5 * 2, std::min(balanced, pool - pages_bytes(wanted_context())));
  }

  int fit_slots(int64_t pool) const {
    const int64_t least_page_bytes = least_pages() * plan_.page_bytes;
    const int64_t share = std::min(slot_share(pool), pool - least_page_bytes);
    const int64_t fitted = std::min<int64_t>(share / plan_.slot_bytes, int64_t{2} * wanted_sequences() + kSpareSlots);
    // Without a slot for a checkpoint, each turn of a conversation would start again.
    const int64_t beside_usual = pool - std::max(least_page_bytes, pages_bytes(kUsualTokens));
    const bool has_spare = (least_slots() + 1) * plan_.slot_bytes <= beside_usual;
    return std::max(static_cast<int>(fitted), least_slots() + (has_spare ? 1 : 0));
  }

  void size_cache() {
    const int64_t context_pages = ceil_div(wanted_context(), kPageTokens);
    int64_t pool = room();
    if (!info_.has_own_memory && !is_limited_) {
      // Other programs need the host's memory too: take half, unless the context calls for more.
      const int64_t one_sequence = context_pages * plan_.page_bytes + (least_slots() + 1) * plan_.slot_bytes;
      pool = std::min(pool, std::max({pool / 2, one_sequence, least_cache_bytes()}));
    }
    CacheCapacity& capacity = plan_.capacity;
    plan_.context = wanted_context();
    plan_.max_sequences = wanted_sequences();
    const bool fit_sequences = options_.max_sequences == 0;

    if (plan_.slot_bytes > 0) {
      capacity.slots = options_.slots > 0 ? options_.slots : fit_slots(pool);
      const int running = fit_sequences ? capacity.slots - capacity.slots / 3 : capacity.slots;
      plan_.max_sequences = std::min(plan_.max_sequences, running);
    }
    if (plan_.page_bytes > 0) {
      // Twice what the sequences can fill leaves the prefix cache as much again.
      const int64_t useful = std::min(2 * context_pages * wanted_sequences(), kMostPages);
      const int64_t fitted = std::min((pool - capacity.slots * plan_.slot_bytes) / plan_.page_bytes, useful);
      capacity.pages = options_.pages > 0 ? options_.pages : std::max(static_cast<int>(fitted), least_pages());
      plan_.context = static_cast<int>(std::min<int64_t>(plan_.context, int64_t{capacity.pages} * kPageTokens));
      const int roomy = std::max(kMostSequences, capacity.pages / (kLeastTokensEach / kPageTokens));
      if (fit_sequences) plan_.max_sequences = std::clamp(std::min(capacity.pages / 2, roomy), 1, plan_.max_sequences);
    }
  }

  void size_host_tier() {
    if (!info_.has_own_memory) return;
    int64_t bytes = options_.host_cache_bytes;
    CacheCapacity& capacity = plan_.capacity;
    if (plan_.slot_bytes > 0) {
      capacity.host_slots = static_cast<int>(std::min(slot_share(bytes) / plan_.slot_bytes, kMostPages));
      bytes -= capacity.host_slots * plan_.slot_bytes;
    }
    if (plan_.page_bytes > 0) capacity.host_pages = static_cast<int>(std::min(bytes / plan_.page_bytes, kMostPages));
  }

  const Model& model_;
  const ModelDescription& description_;
  const Capabilities& backend_;
  const LoadOptions& options_;
  const Placement placement_;
  const BackendInfo info_;
  Blueprint blueprint_;
  std::vector<ExpertsSource> expert_layers_;
  std::vector<AdapterShape> adapter_shapes_;
  bool is_limited_ = false;
  int least_step_rows_ = 0;  // a two-way span is never cut
  int64_t tower_rows_bytes_ = 0;
  int places_ = least_sequences();  // the sequences that the working memory is sized for
  MemoryPlan plan_;
};

}  // namespace

MemoryPlan plan_memory(const Model& model, const Capabilities& backend, const LoadOptions& options,
                       const Placement& placement) {
  constexpr int kMostOfAnything = 1 << 24;
  for (const int value : {options.context, options.max_sequences, options.step_rows, options.pages, options.slots}) {
    if (value < 0 || value > kMostOfAnything) {
      fail<UsageError>("a context or a count of sequences, rows, pages or slots must be from 0 to {}, not {}",
                       kMostOfAnything, value);
    }
  }
  return Planner(model, backend, options, placement).plan();
}

MemoryPlan measure_stage(const Model& model, const Capabilities& backend, const LoadOptions& options, Stage stage) {
  return Planner(model, backend, options, {stage}).measure();
}

std::string summarize(const MemoryPlan& plan) {
  std::vector<std::string> cache;
  if (plan.capacity.pages > 0) cache.push_back(fmt::format("{} tokens", int64_t{plan.capacity.pages} * kPageTokens));
  if (const int slots = plan.capacity.slots; slots > 0) {
    const char* kind = plan.shape.delta_layers.empty() ? "window" : "recurrent state";
    cache.push_back(fmt::format("{} {}{}", slots, kind, slots == 1 ? "" : "s"));
  }
  std::string weights = format_bytes(plan.weight_bytes);
  if (plan.resident_experts > 0) {
    weights += fmt::format(" ({} experts of each layer, the rest {})", plan.resident_experts,
                           plan.experts_from_disk ? "on disk" : "in host memory");
  }
  if (plan.twin_bytes > 0)
    weights += fmt::format(" (and {} for the twin's generated copy)", format_bytes(plan.twin_bytes));
  if (plan.adapters > 0) {
    weights += fmt::format(", adapters {} ({} at once, up to rank {})", format_bytes(plan.adapter_bytes), plan.adapters,
                           plan.adapter_rank);
  }
  return fmt::format("context {} tokens, up to {} at once; weights {}, cache {} ({}), working memory {}; {} was free",
                     plan.context,
                     plan.max_sequences == 1 ? "1 sequence" : fmt::format("{} sequences", plan.max_sequences), weights,
                     format_bytes(plan.cache_bytes()), join(cache, ", "), format_bytes(plan.working_bytes),
                     format_bytes(plan.free_bytes));
}

}  // namespace lockstep
