#include "ops/cpu/delta.h"

#include <algorithm>
#include <array>

#include "device/cpu/threads.h"

namespace octavo::ops::cpu {
namespace {

DeltaChunk chunk_of(const DeltaRule& args, std::int64_t request) {
  const auto own = [&](const TensorView& all) { return all.as<std::int32_t>()[request]; };
  const auto block = [&](int index) { return args.blocks.select(0, index).as<float>(); };
  const DeltaRequests& all = args.requests;
  if (own(all.counts) == 0) return {};
  const bool has_drafts = args.shape.drafts > 0;
  return {.first_row = own(all.first_rows),
          .count = own(all.counts),
          .before = own(all.reads) < 0 ? nullptr : block(own(all.reads)),
          .after = block(own(all.writes)),
          .drafts = has_drafts ? own(all.drafts) : 0,
          .accepted = has_drafts ? own(all.accepted) : 0};
}

/// The convolution's input at a token of a chunk, or null for zeros. Before the chunk come the
/// accepted drafts, and before those the tail.
const float* input_at(const DeltaRule& args, const DeltaChunk& chunk, std::int64_t token) {
  const DeltaShape& shape = args.shape;
  if (token >= 0) return row_of(args.qkvz.elements, chunk.first_row + token);
  if (chunk.before == nullptr) return nullptr;
  token += chunk.accepted;
  if (token >= 0) return chunk.before + shape.draft_start(static_cast<int>(token));
  return chunk.before + shape.tail_end() + token * shape.channels();
}

/// A short chunk keeps some of the old tail. Oldest first, that can move within one block.
void write_tail(const DeltaRule& args, const DeltaChunk& chunk) {
  const int channels = args.shape.channels();
  const int firm = chunk.count - chunk.drafts;
  float* target = chunk.after + args.shape.state_floats();
  for (int age = args.shape.taps - 1; age > 0; --age, target += channels) {
    if (const float* input = input_at(args, chunk, firm - age)) {
      std::copy_n(input, channels, target);
    } else {
      std::fill_n(target, channels, 0);
    }
  }
  for (int draft = 0; draft < chunk.drafts; ++draft) {
    std::copy_n(input_at(args, chunk, firm + draft), channels,
                chunk.after + args.shape.draft_start(draft));
  }
}

}  // namespace

ScratchNeed DeltaOps::need(const DeltaShape& shape, std::int64_t tokens) {
  return ScratchNeed::of_tensor(DType::i32, tokens, 1) +
         ScratchNeed{.temporary =
                         ScratchNeed::of_tensor(DType::f32, tokens, shape.channels()).kept};
}

void DeltaOps::run(const DeltaRule& args, Scratch& scratch) const {
  const TensorView qkv = scratch.temporary(DType::f32, args.out.shape[0], args.shape.channels());
  convolve(args, qkv, scratch);
  // Every old tail has now been read. A request has a task for each value head, and one for that.
  const int heads = args.shape.value_heads;
  const std::int64_t tasks = args.requests.counts.shape[0] * (heads + 1);
  device::parallel_for(threads_, tasks, [&](std::int64_t task, int /*thread*/) {
    const DeltaChunk chunk = chunk_of(args, task / (heads + 1));
    if (chunk.count == 0) return;
    const auto head = static_cast<int>(task % (heads + 1));
    if (head == heads) return write_tail(args, chunk);
    kernels_.recur(args, qkv, chunk, head);
    finish_head(args, chunk, head);
  });
}

void DeltaOps::convolve(const DeltaRule& args, const TensorView& qkv, Scratch& scratch) const {
  const std::int64_t tokens = qkv.shape[0];
  auto* owners = scratch.tensor(DType::i32, tokens, 1).as<std::int32_t>();
  std::fill_n(owners, tokens, -1);
  for (int request = 0; request < args.requests.counts.shape[0]; ++request) {
    const DeltaChunk chunk = chunk_of(args, request);
    std::fill_n(owners + chunk.first_row, chunk.count, request);
  }
  const int taps = args.shape.taps;
  device::for_each_row(threads_, tokens, taps * qkv.shape[1], [&](std::int64_t row) {
    if (owners[row] < 0) {
      std::fill_n(row_of(args.out, row), args.out.shape[1], 0);
      return;
    }
    const DeltaChunk chunk = chunk_of(args, owners[row]);
    std::array<const float*, max_delta_taps> inputs = {};
    for (int tap = 0; tap < taps; ++tap) {
      inputs[tap] = input_at(args, chunk, row - chunk.first_row - (taps - 1 - tap));
    }
    kernels_.convolve(args, inputs.data(), row_of(qkv, row));
  });
}

void DeltaOps::finish_head(const DeltaRule& args, const DeltaChunk& chunk, int head) const {
  const std::int64_t width = args.shape.value_dim;
  for (std::int64_t row = chunk.first_row; row < chunk.first_row + chunk.count; ++row) {
    float* out = row_of(args.out, row) + head * width;
    const float* z = row_of(args.qkvz.elements, row) + args.shape.channels() + head * width;
    const float variance = rows_.mean_square(out, width) + args.norm_epsilon;
    rows_.normalize(out, variance, args.gains.as<float>(), out, width);
    rows_.gate(Activation::silu, z, out, out, width);
  }
}

}  // namespace octavo::ops::cpu
