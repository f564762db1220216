// The CPU back end: cuts a batch into tiles, and shares them among threads.

#include "attention/backend.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "attention/cpu/kernels.h"
#include "core/check.h"
#include "device/cpu/cache_write.h"
#include "device/cpu/threads.h"

namespace octavo::attention::cpu {
namespace {

constexpr int max_head_dim = 1024;
/// Bounds the partial results of a plan to 32 MiB. Tiles that do not fit stay whole.
constexpr std::int64_t max_partial_floats = 8 << 20;
/// Less work than this ends before a second thread could help.
constexpr std::int64_t min_parallel_cost = 1 << 18;

class CpuBackend final : public Backend {
 public:
  CpuBackend(const CacheSpec& spec, const Options& options)
      : spec_(spec),
        options_(options),
        isa_(device::choose_isa()),
        kernels_(device::kernels_for<TileKernels>(isa_)),
        scratch_(device::thread_count()) {
    for (auto& buffer : scratch_) buffer.reserve<float>(Scratch::floats(spec.head_dim));
  }

  std::string name() const override { return concat("cpu ", name_of(isa_)); }

  Plan plan(const Batch& batch, Stream /*stream*/) override {
    cut_tiles(batch);
    list_tasks();
    Plan plan;
    plan.narrow_tiles =
        std::ranges::count_if(tiles_, [](const Tile& tile) { return tile.rows <= narrow_rows; });
    plan.wide_tiles = std::ssize(tiles_) - plan.narrow_tiles;
    for (const Task& merge : merges_) plan.splits += merge.tile->segments();
    plan.workers = static_cast<int>(std::min<std::int64_t>(threads_, std::ssize(tasks_)));
    return plan;
  }

  void run(const Call& call, Stream /*stream*/) override {
    auto* partials = partials_.as<float>();
    device::parallel_for(threads_, std::ssize(tasks_), [&](std::int64_t index, int thread) {
      const Task& task = tasks_[index];
      const Scratch scratch(scratch_[thread], spec_.head_dim);
      if (task.segment == Task::whole) {
        kernels_.attend(call, *task.tile, scratch);
      } else {
        kernels_.attend_segment(call, *task.tile, task.segment, scratch, partials + task.states);
      }
    });
    device::parallel_for(threads_, std::ssize(merges_), [&](std::int64_t index, int thread) {
      const Task& merge = merges_[index];
      kernels_.merge_segments(call, *merge.tile, partials + merge.states,
                              Scratch(scratch_[thread], spec_.head_dim));
    });
  }

 private:
  struct Task {
    static constexpr int whole = -1;

    const Tile* tile = nullptr;
    std::int64_t cost = 0;
    int segment = whole;
    std::int64_t states = 0;  ///< where a split tile's start in `partials_`
  };

  /// In multiply-adds. Widening a key costs about as much as five more rows.
  std::int64_t cost_of(const Tile& tile) const {
    return std::int64_t{2} * (tile.keys().size() + 1) * (tile.rows + 5) * spec_.head_dim;
  }

  void cut_tiles(const Batch& batch) {
    page_ids_.assign(batch.page_ids.begin() + batch.page_offsets.front(),
                     batch.page_ids.begin() + batch.page_offsets.back());
    const int group = options_.num_heads / spec_.num_kv_heads;
    // Tall tiles widen each key less often, but every thread should get a few.
    const int share = batch.query_offsets.back() * options_.num_heads / (2 * max_threads());
    const int height =
        std::clamp(round_up(share, max_tile_rows / 4), max_tile_rows / 4, max_tile_rows);

    const std::vector<float>& slopes = options_.alibi_slopes;
    tiles_.clear();
    for (std::size_t i = 0; i < batch.kv_lengths.size(); ++i) {
      const int tokens = batch.query_offsets[i + 1] - batch.query_offsets[i];
      const std::int32_t* pages =
          page_ids_.data() + (batch.page_offsets[i] - batch.page_offsets[0]);
      for (int kv_head = 0; kv_head < spec_.num_kv_heads; ++kv_head) {
        for (int row = 0; row < tokens * group; row += height) {
          tiles_.push_back({.kv_head = kv_head,
                            .group = group,
                            .first_row = row,
                            .rows = std::min(height, tokens * group - row),
                            .first_token = batch.query_offsets[i],
                            .first_position = batch.kv_lengths[i] - tokens,
                            .kv_length = batch.kv_lengths[i],
                            .mask = {.causal = options_.causal, .window = options_.window},
                            .soft_cap = options_.soft_cap,
                            .alibi_slopes = slopes.empty() ? nullptr : slopes.data(),
                            .pages = pages});
        }
      }
    }
  }

  /// Splits the tiles that would keep one thread busy long after the rest, and puts the largest
  /// tasks first.
  void list_tasks() {
    std::int64_t total_cost = 0;
    for (const Tile& tile : tiles_) total_cost += cost_of(tile);
    threads_ = total_cost < min_parallel_cost ? 1 : max_threads();
    const bool may_split = options_.allow_splits && threads_ > 1;

    tasks_.clear();
    merges_.clear();
    std::int64_t used = 0;
    for (const Tile& tile : tiles_) {
      const std::int64_t cost = cost_of(tile);
      const int segments = tile.segments();
      const std::int64_t floats = tile.rows * state_floats(spec_.head_dim);
      if (may_split && segments > 1 && cost > total_cost / (4 * threads_) &&
          used + segments * floats <= max_partial_floats) {
        merges_.push_back({.tile = &tile, .states = used});
        for (int segment = 0; segment < segments; ++segment, used += floats) {
          tasks_.push_back(
              {.tile = &tile, .cost = cost / segments, .segment = segment, .states = used});
        }
      } else {
        tasks_.push_back({.tile = &tile, .cost = cost});
      }
    }
    partials_.reserve<float>(used);
    std::ranges::stable_sort(tasks_, std::greater{}, &Task::cost);
  }

  int max_threads() const { return static_cast<int>(scratch_.size()); }

  CacheSpec spec_;
  Options options_;
  device::Isa isa_;
  TileKernels kernels_;
  std::vector<device::AlignedBuffer> scratch_;  ///< one a thread

  // The plan. Tasks point to tiles, and tiles to page ids.
  std::vector<std::int32_t> page_ids_;
  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  std::vector<Task> merges_;
  device::AlignedBuffer partials_;
  int threads_ = 1;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options) {
  require(spec.head_dim <= max_head_dim, "attention: head_dim is ", spec.head_dim,
          ", but the CPU kernels take at most ", max_head_dim);
  return std::make_unique<CpuBackend>(spec, options);
}

void append(const KvCache& cache, const TensorView& k, const TensorView& v,
            const TensorView& slots) {
  device::write_cache(cache, k, v, slots);
}

}  // namespace octavo::attention::cpu
