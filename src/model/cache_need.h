#pragma once

// What each layer asks of the cache, and the format in which it gets it.

#include <cstddef>
#include <optional>
#include <variant>
#include <vector>

#include "model/shard.h"
#include "octavo/tensor.h"

namespace octavo::model {

/// What one rank's share of a layer keeps of each token, and how it attends to that.
struct KvNeed {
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

/// What one rank's share of a recurrent layer keeps of each request, however long that is.
struct StateNeed {
  std::size_t bytes = 0;  ///< the same on every rank
};

using CacheNeed = std::variant<KvNeed, StateNeed>;

/// How one layer stores its keys and values. Real value = stored value × scale. A layer with a
/// state ignores its format.
struct CacheFormat {
  DType dtype = DType::e4m3;
  std::vector<float> k_scales = {};  ///< one for each of the layer's KV heads; all 1 if empty
  std::vector<float> v_scales = {};
  bool mixes_keys = false;  ///< see `ops::RopeAppend`
};

/// Throws `InvalidArgument`, naming the layer, unless there is a usable format for each.
void validate(const std::vector<CacheFormat>& formats, const std::vector<CacheNeed>& needs);

}  // namespace octavo::model
