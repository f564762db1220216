#pragma once

// Every check of the public attention calls. Each throws `InvalidArgument`.

#include "attention/backend.h"

namespace octavo::attention {

void validate_options(const CacheSpec& spec, const Options& options);

void validate_batch(const Batch& batch, const CacheSpec& spec, const Limits& limits);

/// Checks a call against the cache and head count that were planned for.
void validate_call(const Call& call, const CacheSpec& spec, int num_heads);

void validate_append(const KvCache& cache, const TensorView& k, const TensorView& v,
                     const TensorView& slots);

}  // namespace octavo::attention
