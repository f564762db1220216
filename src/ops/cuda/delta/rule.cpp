#include "ops/cuda/delta/rule.h"

#include <utility>

#include "ops/cuda/delta/kernels.h"

namespace octavo::ops::cuda::delta {
namespace {

/// Enough for 8,192 requests with 16 key heads.
constexpr std::int64_t arrival_counters = 1 << 18;

/// The 16-bit words that a token takes in `Prepared`.
std::int64_t prepared_width(const DeltaShape& shape) {
  constexpr std::int64_t value_words = head_dim + 2 * tile_tokens + sizeof(Decays) / 2;
  return std::int64_t{2} * shape.key_heads * head_dim + shape.value_heads * value_words;
}

Prepared prepared_in(const TensorView& room, const DeltaShape& shape) {
  auto* next = room.as<std::uint16_t>();
  const auto take = [&](int heads, int width) {
    return std::exchange(next, next + heads * room.shape[0] * width);
  };
  return {.queries = take(shape.key_heads, head_dim),
          .keys = take(shape.key_heads, head_dim),
          .values = take(shape.value_heads, head_dim),
          .triangles = take(shape.value_heads, 2 * tile_tokens),
          .decays = reinterpret_cast<Decays*>(next)};
}

void check(const DeltaRule& args) {
  check_shape(args.shape, "ops");
  for (const Result* input : {&args.qkvz, &args.ba}) {
    require(!input->is_blank && input->bias == nullptr && input->mixture.outputs == nullptr,
            "ops: on a GPU, a delta rule's input with a bias or a mixture must be settled first");
  }
  require(reinterpret_cast<std::uintptr_t>(args.blocks.data) % 16 == 0 &&
              args.blocks.strides[0] % 4 == 0,
          "ops: on a GPU, the delta rule's blocks must start at multiples of 16 bytes");
  const std::int64_t most_requests = arrival_counters / 2 / args.shape.key_heads;
  require(args.requests.counts.shape[0] <= most_requests, "ops: with ", args.shape.key_heads,
          " key heads, a step of the delta rule can have ", most_requests, " requests, not ",
          args.requests.counts.shape[0], "; lower max_num_seqs");
}

}  // namespace

Rule::Rule(const device::Driver& driver, Stream stream)
    : queue_(driver.device(), stream), arrivals_(driver, DType::i32, {arrival_counters}) {
  driver.fill(arrivals_.data, 0, arrivals_.bytes(), stream);
}

ScratchNeed Rule::need(const DeltaShape& shape, std::int64_t tokens) {
  return {.temporary = ScratchNeed::of_tensor(DType::f16, tokens, prepared_width(shape)).kept};
}

void Rule::run(const DeltaRule& args, Scratch& scratch) const {
  check(args);
  if (most_long_requests(args) > 0) {
    const Prepared prepared = prepared_in(
        scratch.temporary(args.out.dtype, args.out.shape[0], prepared_width(args.shape)),
        args.shape);
    queue_.call(prepare_tiles, args, prepared);
    queue_.call(scan_tiles, args, prepared);
  }
  queue_.launch(args.out, recur, args, arrivals_.as<unsigned>());
}

}  // namespace octavo::ops::cuda::delta
