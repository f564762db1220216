#pragma once

// The gated delta rule (Yang et al., 2024): linear attention, whose whole past is a matrix for each
// head.

#include <cstdint>

#include "ops/activations.h"

namespace octavo::ops {

constexpr int max_delta_head_dim = 256;
constexpr int max_delta_taps = 8;
constexpr int max_delta_updates = 3;  ///< in a `DeltaJournal`

struct DeltaShape {
  int key_heads = 0;    ///< and as many heads of queries
  int value_heads = 0;  ///< a multiple of that: runs of them share a query and a key
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;    ///< the tokens that the convolution covers, the current one included
  int drafts = 0;  ///< the most that a request has in a call

  OCTAVO_HOST_DEVICE int key_width() const { return key_heads * key_dim; }
  OCTAVO_HOST_DEVICE int value_width() const { return value_heads * value_dim; }
  /// Of Q, K and V, which go through the convolution.
  OCTAVO_HOST_DEVICE int channels() const { return 2 * key_width() + value_width(); }

  // A block holds a request's state [value_heads, key_dim, value_dim]; then its tail
  // [taps - 1, channels], which is the convolution's last inputs, oldest first; then a
  // `DeltaJournal` for each value head; and then, for each draft, the convolution's input and each
  // value head's `DeltaDraft`.
  OCTAVO_HOST_DEVICE std::int64_t state_floats() const {
    return std::int64_t{key_dim} * value_width();
  }
  OCTAVO_HOST_DEVICE std::int64_t tail_end() const {
    return state_floats() + std::int64_t{taps - 1} * channels();
  }
  OCTAVO_HOST_DEVICE int journal_floats() const {
    return 1 + max_delta_updates * (1 + key_dim + value_dim);
  }
  OCTAVO_HOST_DEVICE std::int64_t journal_start(int head) const {
    return tail_end() + std::int64_t{head} * journal_floats();
  }
  OCTAVO_HOST_DEVICE int update_floats() const { return 4 + key_dim + value_dim; }
  OCTAVO_HOST_DEVICE std::int64_t draft_start(int draft) const {
    return journal_start(value_heads) +
           draft * (channels() + std::int64_t{value_heads} * update_floats());
  }
  OCTAVO_HOST_DEVICE std::int64_t block_floats() const { return draft_start(drafts); }
};

/// The updates that a head's stored state still lacks, oldest first. Each stands for
/// S = decay × S + key ⊗ change. A GPU's decodes add one here, and write the far larger state only
/// when this is full. The CPU leaves it unused.
template <class Float>
class DeltaJournal {
 public:
  OCTAVO_HOST_DEVICE DeltaJournal(const DeltaShape& shape, int head, Float* block)
      : shape_(shape), start_(block + shape.journal_start(head)) {}

  OCTAVO_HOST_DEVICE Float& size() const { return start_[0]; }
  OCTAVO_HOST_DEVICE Float& decay(int update) const { return start_[1 + update]; }
  OCTAVO_HOST_DEVICE Float* key(int update) const {
    return start_ + 1 + max_delta_updates + update * (shape_.key_dim + shape_.value_dim);
  }
  OCTAVO_HOST_DEVICE Float* change(int update) const { return key(update) + shape_.key_dim; }

 private:
  const DeltaShape& shape_;
  Float* start_;
};

/// What a draft did to a head's state: an update, as in the journal. The stored state and tail
/// leave a call's drafts out, and the next call applies those that were accepted.
template <class Float>
struct DeltaDraft {
  OCTAVO_HOST_DEVICE DeltaDraft(const DeltaShape& shape, int draft, int head, Float* block)
      : key(block + shape.draft_start(draft) + shape.channels() + head * shape.update_floats()),
        change(key + shape.key_dim),
        decay(change + shape.value_dim) {}

  Float* key;
  Float* change;
  Float* decay;  ///< one number, padded to four
};

/// A step's requests. All are int32 [requests] on the device, so a graph that captured one mix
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
  // These two are read if the shape has drafts. Both are 0 for a request with over 16 tokens.
  TensorView drafts = {};    ///< the last of its tokens, but never the first
  TensorView accepted = {};  ///< of the drafts in the block that it reads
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
  bool is_sequential = false;  ///< a GPU takes even long chunks token by token
  DeltaRequests requests = {};
  TensorView blocks = {};  ///< float32 [blocks, `block_floats` or more]; rows are any stride apart
  TensorView out = {};     ///< [tokens, value_width]; rows of no request become zeros
};

}  // namespace octavo::ops
