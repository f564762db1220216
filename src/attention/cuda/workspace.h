#pragma once

// The device memory in which a kernel's blocks hand each other results.

#include <cstddef>
#include <cstdint>

#include "attention/cuda/params.h"
#include "device/tensor.h"

namespace octavo::attention::cuda {

/// Words that start as 0.
inline device::Tensor make_arrivals(const device::Driver& driver, std::int64_t count) {
  device::Tensor arrivals(driver, DType::i32, {count});
  const auto stream = driver.make_stream();
  driver.fill(arrivals.data, 0, arrivals.bytes(), *stream);
  driver.synchronize(*stream);
  return arrivals;
}

/// Behind `Partials`, for `count` tiles of `rows` rows.
class PartialStore {
 public:
  PartialStore(const device::Driver& driver, std::int64_t count, int rows, int head_dim)
      : values_(driver, DType::f32, {count, rows, head_dim}),
        log_sums_(driver, DType::f32, {count, rows}),
        arrivals_(make_arrivals(driver, count * max_tile_parts)) {}

  Partials view() const {
    return {values_.as<float>(), log_sums_.as<float>(), arrivals_.as<unsigned>(),
            static_cast<int>(log_sums_.shape[1])};
  }
  std::size_t bytes() const { return values_.bytes() + log_sums_.bytes() + arrivals_.bytes(); }

 private:
  device::Tensor values_;
  device::Tensor log_sums_;
  device::Tensor arrivals_;
};

/// Behind `Levels`. Its outputs take the type of each run's, which has 16 bits.
class LevelStore {
 public:
  LevelStore(const device::Driver& driver, std::int64_t tokens, int heads, int head_dim)
      : tokens_(static_cast<int>(tokens)),
        out_(driver, DType::bf16, {(Level::most + 1) * tokens, heads, head_dim}),
        lse_(driver, DType::f32, {(Level::most + 1) * tokens, heads}),
        arrivals_(make_arrivals(driver, tokens * heads)) {}

  Levels view() const {
    return {{Rows::of(out_), Rows::of(lse_)}, tokens_, arrivals_.as<unsigned>()};
  }
  std::size_t bytes() const { return out_.bytes() + lse_.bytes() + arrivals_.bytes(); }

 private:
  int tokens_;
  device::Tensor out_;
  device::Tensor lse_;
  device::Tensor arrivals_;
};

}  // namespace octavo::attention::cuda
