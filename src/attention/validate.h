#pragma once

// Every check of the public attention calls. Each throws `InvalidArgument`.

#include "octavo/attention.h"

namespace octavo::attention {

void validate_options(const CacheSpec& spec, const Options& options);

/// Returns the pages that a cache needs for the batch.
std::int64_t validate_batch(const Batch& batch, const CacheSpec& spec, const Limits& limits);

void validate_ragged_batch(const RaggedBatch& batch, const CacheSpec& spec, const Limits& limits);

/// Checks a run's arguments against each other, and against what the `Attention` was made for.
void validate_run(const TensorView& q, const KvCache& cache, const TensorView& out,
                  const RunOptions& run, const CacheSpec& spec, const Options& options);

void validate_merge(std::span<const State> parts, const State& merged);

void validate_append(const KvCache& cache, const TensorView& k, const TensorView& v,
                     const TensorView& slots);

}  // namespace octavo::attention
