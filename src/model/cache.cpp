#include "model/cache.h"

#include <map>
#include <set>
#include <utility>

namespace octavo::model {

Cache::Cache(const ModelConfig& config, const Shard& shard, const CacheOptions& options,
             const device::Driver& driver) {
  std::map<std::pair<DType, int>, std::size_t> plan_of;
  for (int index = 0; index < config.num_layers; ++index) {
    const CacheFormat& format = options.formats[index];
    const int window = config.windows[index];
    const device::Tensor pages(
        driver, format.dtype,
        {options.num_pages, 2, shard.kv_heads.count, options.page_size, config.head_dim});
    const KvCache view{.k = pages.select(1, 0).transpose(1, 2),
                       .v = pages.select(1, 1).transpose(1, 2),
                       .k_scale = {format.k_scale},
                       .v_scale = {format.v_scale}};
    const auto [plan, is_new] = plan_of.try_emplace({format.dtype, window}, plans_.size());
    if (is_new) {
      plans_.emplace_back(view.spec(), attention::Options{.num_heads = shard.heads.count,
                                                          .window = window,
                                                          .math = options.math,
                                                          .limits = options.limits});
    }
    layers_.push_back({pages, view, plan->second});
  }
}

void Cache::plan(const attention::Batch& batch, Stream stream) {
  for (attention::Attention& plan : plans_) plan.plan(batch, stream);
}

void Cache::attend(int layer, const TensorView& q, const TensorView& out, Stream stream) {
  plans_[layers_[layer].plan].run(q, layers_[layer].view, out, {.allow_padding = true}, stream);
}

std::string Cache::kernels() const {
  std::set<std::string> names;
  std::string text;
  for (const attention::Attention& plan : plans_) {
    if (names.insert(plan.kernels()).second) text += (text.empty() ? "" : ", ") + plan.kernels();
  }
  return text;
}

std::size_t Cache::bytes() const {
  std::size_t bytes = 0;
  for (const Layer& layer : layers_) bytes += layer.pages.bytes();
  return bytes;
}

std::size_t Cache::workspace_bytes() const {
  std::size_t bytes = 0;
  for (const attention::Attention& plan : plans_) bytes += plan.workspace_bytes();
  return bytes;
}

}  // namespace octavo::model
