#pragma once

// The gated delta rule (Yang et al., 2024): linear attention, whose whole past is a matrix for each
// head.

#include <cstdint>

#include "ops/activations.h"

namespace octavo::ops {

constexpr int max_delta_head_dim = 256;
constexpr int max_delta_taps = 8;

struct DeltaShape {
  int key_heads = 0;    ///< and as many heads of queries
  int value_heads = 0;  ///< a multiple of that: runs of them share a query and a key
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;  ///< the tokens that the convolution covers, the current one included

  OCTAVO_HOST_DEVICE int key_width() const { return key_heads * key_dim; }
  OCTAVO_HOST_DEVICE int value_width() const { return value_heads * value_dim; }
  /// Of Q, K and V, which go through the convolution.
  OCTAVO_HOST_DEVICE int channels() const { return 2 * key_width() + value_width(); }

  // A block holds a request's state [value_heads, key_dim, value_dim], and then its tail
  // [taps - 1, channels]: the convolution's last inputs, oldest first.
  OCTAVO_HOST_DEVICE std::int64_t state_floats() const {
    return std::int64_t{key_dim} * value_width();
  }
  OCTAVO_HOST_DEVICE std::int64_t block_floats() const {
    return state_floats() + std::int64_t{taps - 1} * channels();
  }
};

/// A step's requests. All four are int32 [requests] on the device, so a graph that captured one mix
/// of chunks and decodes serves any other. An entry with a count of 0 is padding, and is not
/// followed.
///
/// A request may read and write the same block, and several may read one. No other request may read
/// or write a block that one writes.
struct DeltaRequests {
  TensorView first_rows = {};
  TensorView counts = {};  ///< of its tokens, which are consecutive rows
  TensorView reads = {};   ///< its block before these tokens; a negative one stands for zeros
  TensorView writes = {};  ///< its block after them, which may hold anything until then
};

/// For each of a request's tokens in turn, and each value head with its state S:
///
///     q, k, v = silu(the convolution of each channel with its own taps)
///     q = q / √(|q|² + 1e-6) / √key_dim, and k = k / √(|k|² + 1e-6)
///     S = S × exp(-exp(log_rate) × softplus(a + step_bias))
///     S = S + k ⊗ (sigmoid(b) × (v - kᵀS))
///     out = the RMS norm of qᵀS × gains × silu(z)
struct DeltaRule {
  static constexpr float length_epsilon = 1e-6F;

  DeltaShape shape = {};
  Result qkvz = {};  ///< [tokens, channels + value_width]
  Result ba = {};    ///< [tokens, 2 × value_heads]: every b, and then every a
  // These four are float32.
  TensorView convolution = {};  ///< [taps, channels]; the last tap is the current token's
  TensorView log_rates = {};    ///< [value_heads]
  TensorView step_bias = {};    ///< [value_heads]
  TensorView gains = {};        ///< [value_dim]
  float norm_epsilon = 0;
  DeltaRequests requests = {};
  TensorView blocks = {};  ///< float32 [blocks, `block_floats` or more]; rows are any stride apart
  TensorView out = {};     ///< [tokens, value_width]; rows of no request become zeros
};

}  // namespace octavo::ops
