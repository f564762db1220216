#include "engine/config.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/check.h"
#include "engine/buckets.h"
#include "model/mixer.h"
#include "ops/ngram.h"

namespace octavo::engine {
namespace {

void validate_speculation(const EngineConfig& config, const model::ModelSpec& model) {
  const Speculation& speculation = config.speculation;
  const int least = speculation.drafter ? 1 : 0;
  require(speculation.max_drafts >= least && speculation.max_drafts <= ops::max_drafts,
          "engine: num_speculative_tokens is ", speculation.max_drafts, ", outside 1 to ",
          ops::max_drafts);
  require(speculation.lookup_min >= 1 && speculation.lookup_min <= speculation.lookup_max &&
              speculation.lookup_max <= ops::NgramRule::most_tokens,
          "engine: prompt_lookup_min is ", speculation.lookup_min, " and prompt_lookup_max ",
          speculation.lookup_max, ", but they must rise, from 1 to ", ops::NgramRule::most_tokens);
  if (!speculation.drafter) return;
  require(speculation.drafter->dtype == model.dtype, "engine: the drafter's dtype is ",
          speculation.drafter->dtype, ", but the model's is ", model.dtype);
  model::validate_drafter(*speculation.drafter, model);
  model::validate_device(*speculation.drafter, config.device);
  model::validate_ranks(*speculation.drafter, config.tensor_parallel_size);
}

}  // namespace

int EngineConfig::token_budget() const {
  const int usual = device.is_cuda() ? 8192 : 512;
  return max_num_batched_tokens.value_or(enable_chunked_prefill ? usual
                                                                : std::max(usual, max_model_len));
}

int EngineConfig::max_running() const { return std::min(max_num_seqs, token_budget()); }

int EngineConfig::max_proposers() const { return std::min(max_running(), token_budget() / 2); }

int EngineConfig::history_size() const {
  constexpr unsigned most = 1 << 16;
  if (speculation.max_drafts == 0 || speculation.drafter) return 0;
  return static_cast<int>(std::min(std::bit_ceil(static_cast<unsigned>(max_model_len)), most));
}

int EngineConfig::padded(int count, int limit) const {
  return device.is_cuda() ? bucket_of(count, limit) : count;
}

int EngineConfig::ranks_per_device() const {
  return device.is_cuda() && !ranks_share_gpu ? 1 : tensor_parallel_size;
}

std::vector<model::CacheNeed> cache_needs(const model::ModelSpec& model, const EngineConfig& config,
                                          model::Shard shard) {
  std::vector<model::CacheNeed> needs = model::cache_needs(model, shard);
  if (const auto& drafter = config.speculation.drafter) {
    const std::vector<model::CacheNeed> more = model::cache_needs(*drafter, shard);
    needs.insert(needs.end(), more.begin(), more.end());
  }
  return needs;
}

void validate(const EngineConfig& config, const model::ModelSpec& model) {
  constexpr int max_size = 1 << 24;
  const std::pair<const char*, int> sizes[] = {
      {"max_model_len", config.max_model_len},
      {"max_num_batched_tokens", config.token_budget()},
      {"max_num_seqs", config.max_num_seqs},
      {"tensor_parallel_size", config.tensor_parallel_size},
      {"block_size", config.page_size}};
  for (const auto& [name, size] : sizes) {
    require(size > 0 && size <= max_size, "engine: ", name, " is ", size, ", outside 1 to 2^24");
  }
  require(config.num_pages.value_or(1) > 0, "engine: num_gpu_blocks_override is ",
          config.num_pages.value_or(1), ", but it must be positive");
  require(config.gpu_memory_utilization > 0 && config.gpu_memory_utilization <= 1,
          "engine: gpu_memory_utilization is ", config.gpu_memory_utilization, ", outside (0, 1]");
  require(config.enable_chunked_prefill || config.token_budget() >= config.max_model_len,
          "engine: without chunked prefill a prompt runs in one step, so raise ",
          "max_num_batched_tokens (", config.token_budget(), ") to max_model_len (",
          config.max_model_len, "), or leave it unset");
  require(config.kv_offloading_size >= 0, "engine: kv_offloading_size is ",
          config.kv_offloading_size, ", but it must be 0 or more GiB");
  require(config.kv_offloading_size == 0 || config.enable_prefix_caching,
          "engine: kv_offloading_size extends the prefix cache, so it needs enable_prefix_caching");
  require(!config.batch_invariant || config.attention_math == attention::Math::exact,
          "engine: attention_math='fast' depends on the batch; leave out that or batch_invariant");
  if (config.target_itl_ms) {
    require(*config.target_itl_ms > 0, "engine: target_itl_ms is ", *config.target_itl_ms,
            ", but it must be positive");
    require(config.enable_chunked_prefill,
            "engine: target_itl_ms sizes chunks, so it needs enable_chunked_prefill");
  }

  model::validate_device(model, config.device);
  model::validate_ranks(model, config.tensor_parallel_size);
  validate_speculation(config, model);
  model::validate(config.cache_formats, cache_needs(model, config, {}));
}

}  // namespace octavo::engine
