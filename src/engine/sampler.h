#pragma once

#include <algorithm>
#include <cstddef>

#include "model/decoder.h"
#include "ops/seats.h"

namespace octavo::engine {

/// Takes rows through an output head and the sampler, a slab of logits at a time.
class Sampler {
 public:
  Sampler(const model::Rank& rank, int slab_rows, int vocab_size)
      : ops_(rank.ops),
        logits_(rank.driver, DType::f32, {slab_rows, vocab_size}),
        scratch_(rank.driver, DType::f32, {slab_rows, vocab_size}) {}

  /// Queues the first `rows` of the decoder's states, with the arrays' rules and samples. Returns
  /// false if `keep_going` cut it short.
  bool queue(model::Decoder& decoder, const ops::StepArrays& arrays, int rows,
             const model::KeepGoing& keep_going) const {
    for (std::int64_t first = 0; first < rows; first += logits_.shape[0]) {
      if (!keep_going()) return false;
      const std::int64_t count = std::min(logits_.shape[0], rows - first);
      const TensorView logits = logits_.slice(0, 0, count);
      decoder.project(decoder.states().slice(0, first, count), logits);
      ops_.sample(logits, scratch_.slice(0, 0, count), arrays.rules + first,
                  arrays.samples + first);
    }
    return true;
  }

  std::size_t bytes() const { return logits_.bytes() + scratch_.bytes(); }

 private:
  ops::Ops& ops_;
  device::Tensor logits_;
  device::Tensor scratch_;
};

}  // namespace octavo::engine
