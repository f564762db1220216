#pragma once

// The measuring half of `octavo bench attention`.

#include <vector>

#include "octavo/attention.h"

namespace octavo::measure {

/// `count` equal requests. Their query tokens are the last of their `kv_tokens`.
struct RequestGroup {
  int count = 0;
  int query_tokens = 0;
  int kv_tokens = 0;
};

/// Causal attention from BF16 queries over an NHD cache of shuffled pages; all data is normal.
struct AttentionWorkload {
  std::vector<RequestGroup> groups = {};
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int page_size = 0;
  DType cache_dtype = DType::e4m3;
  attention::Math math = attention::Math::exact;
  bool device_plan = false;  ///< by `plan_on_device`, from a list of pages
};

struct AttentionMeasurement {
  attention::Plan plan;
  double run_seconds = 0;   ///< on the device, for one call: the median replay over `caches`
  double plan_seconds = 0;  ///< on the host; for a device plan, on the device
  int caches = 0;           ///< the calls in one replay, each on a cache of its own
  int replays = 0;
  /// Relative L2 against the reference kernels on the same stored cache, over `error_tokens`
  /// sampled query tokens. NaN if any output, sampled or not, is not finite.
  double error = 0;
  int error_tokens = 0;
};

/// A GPU replays one graph over 4 to 32 caches 20 times. The CPU does as much of that as fits in a
/// few seconds, and at least one call after the warm-up.
AttentionMeasurement measure_attention(const AttentionWorkload& workload, Device device);

}  // namespace octavo::measure
