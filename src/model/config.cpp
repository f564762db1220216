#include "model/config.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "core/check.h"

namespace octavo::model {

void validate(const ModelConfig& config) {
  constexpr int max_size = 1 << 24;  // keeps every fused width within an int
  const std::pair<const char*, std::int64_t> sizes[] = {
      {"vocab_size", config.vocab_size},
      {"hidden_size", config.hidden_size},
      {"intermediate_size", config.intermediate_size},
      {"num_layers", config.num_layers},
      {"num_heads", config.num_heads},
      {"num_kv_heads", config.num_kv_heads},
      {"head_dim", config.head_dim},
      {"num_heads x head_dim", std::int64_t{config.num_heads} * config.head_dim}};
  for (const auto& [name, size] : sizes) {
    require(size > 0 && size <= max_size, "model: ", name, " is ", size, ", outside 1 to 2^24");
  }
  require(config.num_heads % config.num_kv_heads == 0, "model: num_heads is ", config.num_heads,
          ", which is not a multiple of the ", config.num_kv_heads, " KV heads");
  require(config.head_dim % 2 == 0, "model: head_dim is ", config.head_dim,
          ", but RoPE turns channels in pairs");
  require(std::isfinite(config.norm_epsilon) && config.norm_epsilon >= 0, "model: norm_epsilon is ",
          config.norm_epsilon, ", but it must be finite and not negative");
  require(std::ssize(config.windows) == config.num_layers, "model: there are ",
          config.windows.size(), " windows for ", config.num_layers, " layers");
  require(std::ranges::min(config.windows) >= 0, "model: a layer's window is ",
          std::ranges::min(config.windows), "; give the number of keys a token sees, or 0 for all");
  const auto& frequencies = config.rope_inverse_frequencies;
  require(std::ssize(frequencies) == config.head_dim / 2, "model: a head_dim of ", config.head_dim,
          " needs ", config.head_dim / 2, " RoPE frequencies, but there are ", frequencies.size());
  require(std::ranges::all_of(frequencies, [](float value) { return std::isfinite(value); }) &&
              std::isfinite(config.rope_attention_factor),
          "model: the RoPE frequencies and attention factor must be finite");
  require(config.dtype == DType::bf16 || config.dtype == DType::f16, "model: dtype is ",
          config.dtype, ", but weights are held in bfloat16 or float16");
}

void validate_ranks(const ModelConfig& config, int ranks) {
  require(config.num_heads % ranks == 0 && config.intermediate_size % ranks == 0 &&
              (config.num_kv_heads % ranks == 0 || ranks % config.num_kv_heads == 0),
          "model: ", ranks, " ranks cannot share ", config.num_heads, " heads, ",
          config.num_kv_heads, " KV heads and ", config.intermediate_size, " MLP channels equally");
}

Shard::Shard(const ModelConfig& config, int rank, int ranks) : has_tables(rank == 0) {
  validate_ranks(config, ranks);
  const Range own{.begin = rank, .count = 1};
  heads = own * (config.num_heads / ranks);
  kv_heads = {rank * config.num_kv_heads / ranks, std::max(1, config.num_kv_heads / ranks)};
  channels = own * (config.intermediate_size / ranks);
}

}  // namespace octavo::model
