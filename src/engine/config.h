#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "device/group.h"
#include "engine/prefix_tree.h"
#include "model/cache.h"
#include "model/checkpoint.h"
#include "model/spec.h"

namespace octavo::engine {

struct Speculation {
  int max_drafts = 0;     ///< for a request in a step; 0 is no speculation
  bool is_fixed = false;  ///< a request gets as many as there is room for, whether they pay or not
  /// A smaller model or a draft head. Without one, drafts are looked up in the request itself.
  std::optional<model::ModelSpec> drafter = {};
  /// The drafter's, or null for random weights. It is only read while the engine starts.
  const model::Checkpoint* checkpoint = nullptr;
  // As in `ops::NgramRule`.
  int lookup_min = 1;
  int lookup_max = 1;
};

/// The options have vLLM's meanings.
struct EngineConfig {
  Device device = {};
  std::vector<model::CacheFormat> cache_formats = {};  ///< [layers], and then the drafter's
  int max_model_len = 0;
  /// A cache too small for `max_model_len` tokens is then no error, and limits requests instead.
  bool fit_model_len = false;
  std::optional<int> max_num_batched_tokens = {};  ///< see `token_budget`
  std::optional<double> target_itl_ms = {};        ///< for 99% of the steps that have decodes
  int max_num_seqs = 256;
  /// How many steps a request waits for those that passed it, before they are preempted.
  int grace_steps = 256;
  bool enable_chunked_prefill = true;
  bool enable_prefix_caching = true;
  int page_size = 16;
  /// Room for so many pages in every layer, and for states. As much as memory allows, if unset.
  std::optional<int> num_pages = {};
  /// GiB of host memory for a second tier of the prefix cache, over all ranks. 0 is none.
  double kv_offloading_size = 0;
  /// The share of a GPU's total memory, or of the host's available memory, to use at most.
  double gpu_memory_utilization = 0.9;
  attention::Math attention_math = attention::Math::exact;
  /// On a GPU too, a request's bits then depend on nothing but the request.
  bool batch_invariant = false;
  /// A GPU queues each kernel itself, and captures no graphs. The answers are the same.
  bool enforce_eager = false;
  Speculation speculation = {};
  PrefixHash prefix_hash = hash_page;
  int tensor_parallel_size = 1;  ///< above 1, rank r takes GPU r
  bool ranks_share_gpu = false;  ///< unless all take `device`, for testing
  /// If set, it links the ranks in place of the device's usual way.
  std::function<std::unique_ptr<device::Group>()> make_group = {};

  /// The most tokens in a step: `max_num_batched_tokens`, or a default that suits the device.
  int token_budget() const;
  /// The most requests that run at once. Each needs a token of every step's budget.
  int max_running() const;
  /// The most requests for which a step proposes drafts. A drafter runs two tokens for each.
  int max_proposers() const;
  /// How many of a request's latest tokens its drafts are looked up in: a power of two, or 0.
  int history_size() const;
  /// A GPU pads `count` tokens or rows to a bucket.
  int padded(int count, int limit) const;
  int ranks_per_device() const;
};

/// Those of the model's layers, and then of the drafter's.
std::vector<model::CacheNeed> cache_needs(const model::ModelSpec& model, const EngineConfig& config,
                                          model::Shard shard);

/// Throws `InvalidArgument`, naming the option, unless `config` can run `model`.
void validate(const EngineConfig& config, const model::ModelSpec& model);

}  // namespace octavo::engine
