// Attention for one tile of rows. Compiled once for each instruction set.

#include <cmath>
#include <numbers>

#include "attention/cpu/kernels.h"
#include "attention/cpu/product.h"
#include "attention/cpu/scores.h"
#include "attention/cpu/softmax.h"
#include "attention/cpu/span.h"
#include "device/cpu/cache_write.h"

namespace octavo::attention::cpu {
OCTAVO_SIMD_BEGIN
namespace {

using simd::lanes;

int head_dim_of(const Call& call) { return static_cast<int>(call.q.shape[2]); }

/// Where a tile's row starts in a tensor whose first axes are [tokens, heads].
template <class T>
T* row_in(const TensorView& tensor, const Tile& tile, int row) {
  return tensor.as<T>() + tile.token(row) * tensor.strides[0] + tile.head(row) * tensor.strides[1];
}

template <class T>
void load_queries(const Call& call, const Tile& tile, Rows queries) {
  const int head_dim = head_dim_of(call);
  const float scale =
      call.softmax_scale * device::scale_of(call.cache.k_scale, tile.kv_head) * simd::log2_e;
  for (int row = 0; row < tile.rows; ++row) {
    const T* query = row_in<T>(call.q, tile, row);
    for (int d = 0; d < head_dim; d += lanes) {
      simd::store(simd::load(query + d, head_dim - d) * scale, queries[row] + d);
    }
  }
}

/// Counts a sink into a row's LSE, and returns the share of the weight that is left to its keys.
float add_sink(double& lse, double sink) {
  if (sink == -simd::infinity) return 1;
  const double keys = lse;
  lse = std::max(keys, sink) + std::log1p(std::exp(-std::abs(keys - sink)));
  return static_cast<float>(std::exp(keys - lse));
}

template <class T>
void store_results(const Call& call, const Tile& tile, const States& states) {
  const int head_dim = head_dim_of(call);
  for (int row = 0; row < tile.rows; ++row) {
    const float sum = states.sum(row);
    float scale = device::scale_of(call.cache.v_scale, tile.kv_head);
    double lse = 0;
    if (call.lse || call.sinks)
      lse = states.largest(row) * std::numbers::ln2 + std::log(double{sum});
    if (call.sinks) {
      scale *= add_sink(lse, call.sinks.as<float>()[tile.head(row) * call.sinks.strides[0]]);
    }
    const float divisor = sum == 0 ? 1 : sum;  // a row that saw no key gives 0
    T* out = row_in<T>(call.out, tile, row);
    for (int d = 0; d < head_dim; d += lanes) {
      simd::store(simd::load(states.values()[row] + d) / divisor * scale, out + d, head_dim - d);
    }
    if (call.lse) *row_in<float>(call.lse, tile, row) = static_cast<float>(lse);
  }
}

/// Walks a tile over its keys, span by span.
class Walk {
 public:
  Walk(const Call& call, const Tile& tile, const Scratch& scratch)
      : cache_(call.cache),
        mask_(call.mask),
        tile_(tile),
        head_dim_(head_dim_of(call)),
        queries_{scratch.queries, padded_dim(head_dim_)},
        keys_{scratch.widened, span_keys},
        values_{scratch.widened, padded_dim(head_dim_)},
        weights_{scratch.weights, span_keys} {
    visit_float(call.q.dtype, [&]<class T>(T) { load_queries<T>(call, tile, queries_); });
    for (int row = 0; row < tile.rows; ++row) visible_[row] = tile.visible(row);
  }

  /// Sets `states` to the rows' softmax over one of the tile's segments.
  void attend_segment(int segment, const States& states) const {
    const int start = (tile_.first_segment() + segment) * segment_keys;
    const KeyRange keys = clip(tile_.keys(), start, segment_keys);
    states.clear();
    Span spans[2];
    int index = keys.begin / span_keys;
    spans[index % 2].locate(tile_, cache_.k, start + index * span_keys);
    for (; index * span_keys < keys.end; ++index) {
      Span& next = spans[(index + 1) % 2];
      next.locate(tile_, cache_.k, start + (index + 1) * span_keys);
      visit_float(cache_.k.dtype, [&]<class Stored>(Stored) {
        if constexpr (sizeof(Stored) <= 2) attend_span<Stored>(spans[index % 2], next, states);
      });
    }
  }

 private:
  KeyRange seen_by(int row, const Span& span) const {
    return clip(visible_[row], span.first, span_keys);
  }

  template <class Stored>
  void attend_span(const Span& span, const Span& next, const States& states) const {
    const std::int64_t* upcoming = next.keys.size() > 0 ? next.offsets : span.offsets;
    const SpanReader<Stored> keys = {cache_.k.as<Stored>(), span.offsets, upcoming};
    const SpanReader<Stored> values = {cache_.v.as<Stored>(), span.offsets, upcoming};
    // The rows that see any of the span are consecutive.
    int first = 0;
    int end = tile_.rows;
    while (seen_by(first, span).size() == 0) ++first;
    while (seen_by(end - 1, span).size() == 0) --end;
    // Few rows read the cache directly. For many, it pays to widen the span into memory first.
    const bool is_narrow = end - first <= narrow_rows;

    if (is_narrow) {
      score_directly(queries_.from(first), end - first, keys, span.keys, head_dim_,
                     weights_.from(first));
    } else {
      widen_keys(keys, span.keys, head_dim_, keys_.data);
      multiply<Rows>({.left = queries_,
                      .right = keys_,
                      .out = weights_,
                      .depth = head_dim_,
                      .columns = span_keys},
                     first, end);
    }

    float decay[max_tile_rows];
    for (int row = first; row < end; ++row) {
      adjust_scores(tile_, row, mask_, span.first, seen_by(row, span), weights_[row]);
      decay[row] = states.weigh(row, weights_[row], seen_by(row, span));
    }

    if (is_narrow && head_dim_ % lanes == 0) {
      accumulate(span, values, first, end, decay, states);
    } else {
      widen_values(values, span.keys, head_dim_, values_);
      accumulate(span, values_, first, end, decay, states);
    }
  }

  /// Adds weights × values, for each run of rows over just the keys that it sees. A weight of 0
  /// would not do for the other keys: their values may be infinite.
  template <class Values>
  void accumulate(const Span& span, Values values, int first, int end, const float* decay,
                  const States& states) const {
    for (int row = first; first < end; first = row) {
      const KeyRange seen = seen_by(first, span);
      while (row < end && seen_by(row, span).begin == seen.begin &&
             seen_by(row, span).end == seen.end) {
        ++row;
      }
      multiply<Values>({.left = weights_.from(0, seen.begin),
                        .right = values.from(seen.begin),
                        .out = states.values(),
                        .depth = seen.size(),
                        .columns = round_up(head_dim_, lanes),
                        .decay = decay},
                       first, row);
    }
  }

  const KvCache& cache_;
  const MaskTable& mask_;
  const Tile& tile_;
  int head_dim_;
  Rows queries_;
  Rows keys_;
  Rows values_;
  Rows weights_;
  KeyRange visible_[max_tile_rows];
};

void finish(const Call& call, const Tile& tile, const States& total) {
  visit_float(call.out.dtype, [&]<class T>(T) { store_results<T>(call, tile, total); });
}

void attend(const Call& call, const Tile& tile, const Scratch& scratch) {
  const Walk walk(call, tile, scratch);
  const States total(scratch.total, tile.rows, head_dim_of(call));
  const States part(scratch.segment, tile.rows, head_dim_of(call));
  total.clear();
  for (int segment = 0; segment < tile.segments(); ++segment) {
    walk.attend_segment(segment, part);
    total.merge(part);
  }
  finish(call, tile, total);
}

void attend_segment(const Call& call, const Tile& tile, int segment, const Scratch& scratch,
                    float* states) {
  Walk(call, tile, scratch).attend_segment(segment, States(states, tile.rows, head_dim_of(call)));
}

void merge_segments(const Call& call, const Tile& tile, float* states, const Scratch& scratch) {
  const int head_dim = head_dim_of(call);
  const States total(scratch.total, tile.rows, head_dim);
  total.clear();
  for (int segment = 0; segment < tile.segments(); ++segment) {
    total.merge(States(states + segment * tile.rows * state_floats(head_dim), tile.rows, head_dim));
  }
  finish(call, tile, total);
}

}  // namespace

constexpr TileKernels tile_kernels = {
    .attend = attend, .attend_segment = attend_segment, .merge_segments = merge_segments};

OCTAVO_SIMD_END
}  // namespace octavo::attention::cpu

OCTAVO_EXPORT_KERNELS(attention::cpu::TileKernels, attention::cpu::tile_kernels)
