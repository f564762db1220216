// Attention as it is defined, one row at a time in double precision.

#include "attention/backend.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/codec.h"

namespace octavo::attention::reference {
namespace {

/// The `head_dim` elements of `tensor` from `offset` on.
std::vector<float> read_row(const TensorView& tensor, std::int64_t offset) {
  std::vector<float> row(tensor.shape[tensor.rank - 1]);
  convert(tensor.as<std::byte>() + offset * size_of(tensor.dtype), tensor.dtype, row.data(),
          DType::f32, std::ssize(row));
  return row;
}

double scale_of(const Scale& scale, int kv_head) {
  const TensorView& heads = scale.per_head;
  return double{scale.value} * (heads ? heads.as<float>()[kv_head * heads.strides[0]] : 1.0F);
}

class ReferenceBackend final : public Backend {
 public:
  ReferenceBackend(const CacheSpec& spec, const Options& options)
      : spec_(spec), options_(options) {}

  std::string name() const override { return "reference"; }

  Plan plan(const Batch& batch, Stream /*stream*/) override {
    tokens_.clear();
    page_ids_.assign(batch.page_ids.begin(), batch.page_ids.begin() + batch.page_offsets.back());
    for (std::size_t i = 0; i < batch.kv_lengths.size(); ++i) {
      const int kv_length = batch.kv_lengths[i];
      const int query_length = batch.query_offsets[i + 1] - batch.query_offsets[i];
      for (int position = kv_length - query_length; position < kv_length; ++position) {
        tokens_.push_back({position, kv_length - query_length, kv_length, batch.page_offsets[i]});
      }
    }
    Plan plan;
    plan.narrow_tiles = std::ssize(tokens_) * options_.num_heads;
    plan.workers = 1;
    return plan;
  }

  void run(const Call& call, Stream /*stream*/) override {
    const std::int64_t rows = std::ssize(tokens_) * options_.num_heads;
#pragma omp parallel for schedule(dynamic)
    for (std::int64_t row = 0; row < rows; ++row) {
      attend(call, static_cast<int>(row / options_.num_heads),
             static_cast<int>(row % options_.num_heads));
    }
  }

 private:
  struct Token {
    int position;
    int first_position;  ///< of the request's first query token
    int kv_length;
    int first_page;
  };

  struct Key {
    std::int64_t offset;  ///< where it starts in K, and its value in V
    int distance;         ///< from the token's position
  };

  std::vector<Key> visible_keys(const Call& call, int index, int kv_head) const {
    const Token& token = tokens_[index];
    const TensorView& k = call.cache.k;
    std::vector<Key> keys;
    for (int key = 0; key < token.kv_length; ++key) {
      if (options_.causal && key > token.position) continue;
      if (options_.window > 0 && token.position - key >= options_.window) continue;
      if (call.mask.data != nullptr && !call.mask.shows(index, token.first_position, key)) continue;
      const std::int64_t page = page_ids_[token.first_page + key / k.shape[1]];
      keys.push_back(
          {page * k.strides[0] + key % k.shape[1] * k.strides[1] + kv_head * k.strides[2],
           std::abs(token.position - key)});
    }
    return keys;
  }

  double adjust(double score, int head, int distance) const {
    const double cap = options_.soft_cap;
    if (cap > 0) score = cap * std::tanh(score / cap);
    if (!options_.alibi_slopes.empty()) score -= double{options_.alibi_slopes[head]} * distance;
    return score;
  }

  void attend(const Call& call, int token, int head) const {
    const KvCache& cache = call.cache;
    const int kv_head = head / (options_.num_heads / spec_.num_kv_heads);
    const auto keys = visible_keys(call, token, kv_head);
    const auto query = read_row(call.q, token * call.q.strides[0] + head * call.q.strides[1]);

    std::vector<double> scores;
    for (const auto& [offset, distance] : keys) {
      const auto key = read_row(cache.k, offset);
      double product = 0;
      for (int d = 0; d < spec_.head_dim; ++d) product += double{query[d]} * key[d];
      const double score = product * scale_of(cache.k_scale, kv_head) * call.softmax_scale;
      scores.push_back(adjust(score, head, distance));
    }
    if (call.sinks) scores.push_back(call.sinks.as<float>()[head * call.sinks.strides[0]]);

    double largest = std::numeric_limits<double>::lowest();
    for (const double score : scores) largest = std::max(largest, score);
    double total = 0;
    for (const double score : scores) total += std::exp(score - largest);

    std::vector<double> mean(spec_.head_dim);
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const auto value = read_row(cache.v, keys[i].offset);
      const double weight =
          std::exp(scores[i] - largest) / total * scale_of(cache.v_scale, kv_head);
      for (int d = 0; d < spec_.head_dim; ++d) mean[d] += weight * value[d];
    }

    const std::vector<float> result(mean.begin(), mean.end());
    convert(result.data(), DType::f32, call.out.select(0, token).select(0, head).data,
            call.out.dtype, spec_.head_dim);
    if (call.lse) {
      call.lse.as<float>()[token * call.lse.strides[0] + head * call.lse.strides[1]] =
          static_cast<float>(largest + std::log(total));
    }
  }

  CacheSpec spec_;
  Options options_;
  std::vector<Token> tokens_;
  std::vector<std::int32_t> page_ids_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const CacheSpec& spec, const Options& options) {
  return std::make_unique<ReferenceBackend>(spec, options);
}

}  // namespace octavo::attention::reference
