#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/tensor.h"
#include "model/config.h"
#include "model/saturation.h"
#include "octavo/attention.h"

namespace octavo::model {

/// How one layer stores its keys and values. Real value = stored value × scale.
struct CacheFormat {
  DType dtype = DType::e4m3;
  std::vector<float> k_scales = {};  ///< one for each of the model's KV heads; all 1 if empty
  std::vector<float> v_scales = {};
  bool mixes_keys = false;  ///< see `ops::RopeAndAppend`
};

/// Throws `InvalidArgument`, naming the layer, unless there is a usable format for each.
void validate(const std::vector<CacheFormat>& formats, const ModelConfig& config);

struct CacheOptions {
  std::vector<CacheFormat> formats = {};  ///< [layers]
  std::int64_t num_pages = 0;
  int page_size = 0;
  attention::Math math = attention::Math::exact;
  attention::Limits limits = {};
};

/// One shard's paged keys and values for every layer, and the attention over them. A page id names
/// the same page in each layer. The pages start uninitialised and untouched.
class Cache {
 public:
  Cache(const ModelConfig& config, const Shard& shard, const CacheOptions& options,
        const device::Driver& driver);

  /// Plans a step, once for each pair of format and window.
  void plan(const attention::Batch& batch, Stream stream);
  /// `q` and `out` are [tokens, heads, head_dim]. Rows past the plan's are padding.
  void attend(int layer, const TensorView& q, const TensorView& out, Stream stream);

  const KvCache& layer(int index) const { return layers_[index].view; }
  bool mixes_keys(int layer) const { return layers_[layer].mixes_keys; }
  const Saturation& saturation() const { return saturation_; }
  /// Of the pages of all layers.
  std::size_t bytes() const;
  std::size_t workspace_bytes() const;
  /// Layers of different formats may run different kernels; each is named once.
  std::string kernels() const;

 private:
  struct Layer {
    /// [pages, K and V, kv_heads, slots, head_dim]: one head's keys in a page are contiguous.
    device::Tensor pages;
    KvCache view;
    bool mixes_keys;
    std::size_t plan;  ///< index into `plans_`
  };

  Saturation saturation_;
  device::Tensor scales_;  ///< [layers, K and V, kv_heads]
  std::vector<Layer> layers_;
  std::vector<attention::Attention> plans_;
};

}  // namespace octavo::model
