#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/decoder.h"
#include "model/kv_bounds.h"
#include "ops/comparison.h"

namespace octavo::model {

/// What one run made of a text: enough to give the logits of every position.
struct Trace {
  device::Tensor states;  ///< [tokens, hidden_size], after the last norm
  std::string kernels;    ///< attention's
};

/// A model without an engine, for measuring it: it reads one text at a time, with any cache, and
/// shows what generation does not. It serves one thread at a time.
class Probe {
 public:
  /// A text has at most `max_length` tokens. Whenever `keep_going` says no, an `Error` is thrown.
  Probe(const ModelSpec& model, Device device, const Checkpoint& checkpoint, int max_length,
        KeepGoing keep_going);
  ~Probe();

  /// Reads `tokens` into a new cache.
  Trace run(std::span<const std::int32_t> tokens, const std::vector<CacheFormat>& formats,
            attention::Math math);

  /// Compares the last positions of two runs, one for each of `targets`. The runs may be another
  /// probe's, if its output head is the same.
  std::vector<ops::Comparison> compare(const Trace& reference, const Trace& trial,
                                       std::span<const std::int32_t> targets);

  /// What the last run stored in a layer, before scales: [K and V, kv_heads, tokens, head_dim].
  std::vector<float> stored(int layer) const;
  /// The largest magnitudes among those.
  PerHead peaks(int layer) const;

  std::string weight_kinds() const { return decoder_->weights().kinds; }

 private:
  template <class T>
  device::Tensor upload(std::span<const T> values) const;
  void check_tokens(std::span<const std::int32_t> tokens) const;

  int vocab_size_;
  std::vector<CacheNeed> needs_;
  int max_length_;
  int chunk_;  ///< tokens a step
  KeepGoing keep_going_;
  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  std::unique_ptr<ops::Ops> ops_;
  device::SoleRank communicator_;
  std::unique_ptr<Decoder> decoder_;
  // Of the last run.
  std::unique_ptr<Cache> cache_;
  std::vector<int> first_pages_;  ///< [layers]: the text's pages are consecutive from there
  int length_ = 0;
};

}  // namespace octavo::model
