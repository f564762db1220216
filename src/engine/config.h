#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "device/group.h"
#include "engine/prefix_tree.h"
#include "model/cache.h"
#include "model/spec.h"

namespace octavo::engine {

/// The options have vLLM's meanings.
struct EngineConfig {
  Device device = {};
  std::vector<model::CacheFormat> cache_formats = {};  ///< [layers]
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
  PrefixHash prefix_hash = hash_page;
  int tensor_parallel_size = 1;  ///< above 1, rank r takes GPU r
  bool ranks_share_gpu = false;  ///< unless all take `device`, for testing
  /// If set, it links the ranks in place of the device's usual way.
  std::function<std::unique_ptr<device::Group>()> make_group = {};

  /// The most tokens in a step: `max_num_batched_tokens`, or a default that suits the device.
  int token_budget() const;
  /// The most requests that run at once. Each needs a token of every step's budget.
  int max_running() const;
  int ranks_per_device() const;
};

/// Throws `InvalidArgument`, naming the option, unless `config` can run `model`.
void validate(const EngineConfig& config, const model::ModelSpec& model);

}  // namespace octavo::engine
