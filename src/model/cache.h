#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "device/tensor.h"
#include "model/counters.h"
#include "model/shard.h"
#include "octavo/attention.h"

namespace octavo::model {

/// What one rank's share of a layer keeps of each token, and how it attends to that.
struct CacheNeed {
  int heads = 0;
  Range kv_heads = {};
  int all_kv_heads = 0;    ///< of the whole layer
  bool is_repeat = false;  ///< an earlier rank has the same KV heads
  int head_dim = 0;
  // As in `AttentionSpec`.
  int window = 0;
  std::optional<float> softmax_scale = {};
  float soft_cap = 0;

  std::size_t elements_per_token() const { return std::size_t{2} * kv_heads.count * head_dim; }
};

/// How one layer stores its keys and values. Real value = stored value × scale.
struct CacheFormat {
  DType dtype = DType::e4m3;
  std::vector<float> k_scales = {};  ///< one for each of the layer's KV heads; all 1 if empty
  std::vector<float> v_scales = {};
  bool mixes_keys = false;  ///< see `ops::RopeAppend`
};

/// Throws `InvalidArgument`, naming the layer, unless there is a usable format for each.
void validate(const std::vector<CacheFormat>& formats, const std::vector<CacheNeed>& needs);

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
  Cache(const std::vector<CacheNeed>& needs, const CacheOptions& options,
        const device::Driver& driver);

  /// Plans a step, once for each kind of layer.
  void plan(const attention::Batch& batch, Stream stream);
  /// `q` and `out` are [tokens, heads, head_dim]. Rows past the plan's are padding. `sinks` are
  /// optional, and as in `attention::RunOptions`.
  void attend(int layer, const TensorView& q, const TensorView& out, const TensorView& sinks,
              Stream stream);

  const KvCache& layer(int index) const { return layers_[index].view; }
  bool mixes_keys(int layer) const { return layers_[layer].mixes_keys; }
  /// As `ops::RopeAppend` takes it. It is absent where an earlier rank counts the same heads.
  TensorView saturated(int layer) const { return layers_[layer].saturated; }
  /// For each layer, the elements of K and of V that were too large for its format.
  const Counters& saturation() const { return saturation_; }
  /// Of the pages of all layers.
  std::size_t bytes() const;
  std::size_t workspace_bytes() const;
  /// Layers of different formats may run different kernels; each is named once.
  std::string kernels() const;

 private:
  struct Layer {
    /// [pages, K and V, kv_heads, slots, head_dim]: one head's keys in a page are contiguous.
    device::Tensor pages;
    device::Tensor scales;  ///< [K and V, kv_heads]
    KvCache view;
    bool mixes_keys;
    TensorView saturated;
    std::optional<float> softmax_scale;
    std::size_t plan;  ///< index into `plans_`
  };

  Counters saturation_;
  std::vector<Layer> layers_;
  std::vector<attention::Attention> plans_;
};

}  // namespace octavo::model
