#include "model/cache.h"

#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "core/check.h"

namespace octavo::model {

void validate(const std::vector<CacheFormat>& formats, const std::vector<CacheNeed>& needs) {
  require(formats.size() == needs.size(), "model: there are ", formats.size(),
          " cache formats for ", needs.size(), " layers");
  for (std::size_t layer = 0; layer < needs.size(); ++layer) {
    const CacheFormat& format = formats[layer];
    const int heads = needs[layer].all_kv_heads;
    require(is_cache_format(format.dtype), "model: the cache cannot be ", format.dtype,
            "; use fp8_e4m3, fp8_e5m2, bfloat16 or float16");
    for (const std::vector<float>& scales : {format.k_scales, format.v_scales}) {
      require(scales.empty() || std::ssize(scales) == heads, "model: layer ", layer, " has ",
              scales.size(), " KV scales for ", heads, " KV heads");
      for (const float scale : scales) {
        require(std::isnormal(scale) && scale > 0, "model: a KV scale of layer ", layer, " is ",
                scale, ", but it must be positive and finite, and not subnormal");
      }
    }
  }
}

Cache::Cache(const std::vector<CacheNeed>& needs, const CacheOptions& options,
             const device::Driver& driver)
    : saturation_(driver.device(), static_cast<int>(needs.size())) {
  const auto stream = driver.make_stream();
  std::map<std::tuple<DType, int, int, int, int, float>, std::size_t> plan_of;
  for (int index = 0; index < std::ssize(needs); ++index) {
    const CacheNeed& need = needs[index];
    const CacheFormat& format = options.formats[index];
    const int kv_heads = need.kv_heads.count;
    const device::Tensor pages(driver, format.dtype,
                               {options.num_pages, 2, kv_heads, options.page_size, need.head_dim});
    const device::Tensor scales(driver, DType::f32, {2, kv_heads});
    const auto upload = [&](const std::vector<float>& values, int half) -> Scale {
      if (values.empty()) return {};
      const TensorView share = scales.select(0, half);
      driver.copy(share.data, &values[need.kv_heads.begin], kv_heads * sizeof(float), *stream);
      return {.per_head = share};
    };
    const KvCache view{.k = pages.select(1, 0).transpose(1, 2),
                       .v = pages.select(1, 1).transpose(1, 2),
                       .k_scale = upload(format.k_scales, 0),
                       .v_scale = upload(format.v_scales, 1)};
    const auto [plan, is_new] = plan_of.try_emplace(
        {format.dtype, need.heads, kv_heads, need.head_dim, need.window, need.soft_cap},
        plans_.size());
    if (is_new) {
      plans_.emplace_back(view.spec(), attention::Options{.num_heads = need.heads,
                                                          .window = need.window,
                                                          .soft_cap = need.soft_cap,
                                                          .math = options.math,
                                                          .limits = options.limits});
    }
    layers_.push_back({.pages = pages,
                       .scales = scales,
                       .view = view,
                       .mixes_keys = format.mixes_keys,
                       .saturated = need.is_repeat ? TensorView{} : saturation_.pair(index),
                       .softmax_scale = need.softmax_scale,
                       .plan = plan->second});
  }
  driver.synchronize(*stream);
}

void Cache::plan(const attention::Batch& batch, Stream stream) {
  for (attention::Attention& plan : plans_) plan.plan(batch, stream);
}

void Cache::attend(int layer, const TensorView& q, const TensorView& out, const TensorView& sinks,
                   Stream stream) {
  const Layer& own = layers_[layer];
  plans_[own.plan].run(q, own.view, out,
                       {.softmax_scale = own.softmax_scale, .allow_padding = true, .sinks = sinks},
                       stream);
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
