// The residual's sum and its RMS norm, with the sum of a token's experts on the way.

#include "ops/cuda/kernels.h"
#include "ops/cuda/row_grid.cuh"
#include "ops/cuda/row_io.cuh"

namespace octavo::ops::cuda {
namespace {

/// The experts' outputs for token `blockIdx.x`.
class MixtureReader {
 public:
  __device__ __forceinline__ explicit MixtureReader(const Result& result) : result_(result) {}

  /// For the whole block, which need not have waited: see `Groups`.
  __device__ __forceinline__ void fetch_choices() const {
    const Mixture& mixture = result_.mixture;
    if (threadIdx.x < max_top_k) {
      const std::int64_t index = grid_row() * mixture.top_k + threadIdx.x;
      choices()[threadIdx.x] =
          static_cast<int>(threadIdx.x) < mixture.top_k
              ? Choice{__ldcg(mixture.rows + index), __ldcg(mixture.weights + index)}
              : Choice{-1, 0};
    }
    __syncthreads();  // the choices are in shared memory
  }

  /// Loads `AtOnce` experts' octets before it adds any.
  template <int AtOnce>
  __device__ __forceinline__ void add_to(Octet& sum, int column) const {
    static_assert(max_top_k % AtOnce == 0);
    const auto* outputs = static_cast<const uint4*>(result_.mixture.outputs) + column / Octet::size;
    const std::int64_t stride = result_.elements.shape[1] / Octet::size;
#pragma unroll 1
    for (int first = 0; first < result_.mixture.top_k; first += AtOnce) {
      uint4 words[AtOnce] = {};
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        const int row = choices()[first + i].row;
        if (row >= 0) words[i] = outputs[row * stride];
      }
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        const Octet output = Octet::unpack(result_.elements.dtype, words[i]);
#pragma unroll
        for (int j = 0; j < Octet::size; ++j)
          sum[j] = fmaf(choices()[first + i].weight, output[j], sum[j]);
      }
    }
  }

 private:
  struct Choice {
    int row;
    float weight;
  };

  __device__ __forceinline__ static Choice* choices() {
    __shared__ Choice memory[max_top_k];
    return memory;
  }

  const Result& result_;
};

/// A block for each row. Without a residual, the sum goes to the update's elements. The `Usual`
/// kernel has a residual and gains, and neither bias nor mixture, which would cost it registers.
template <Rounding Kind, int Held, bool Usual>
__global__ void __launch_bounds__(max_row_threads)
    norm_kernel(const __grid_constant__ Norm norm, const __grid_constant__ Operand out) {
  const RowShare<Held> share(out.elements);
  const auto width = static_cast<int>(out.width());
  const Result& update = norm.update;
  const bool has_residual = Usual || norm.residual.data != nullptr;
  const DType dtype = has_residual ? norm.residual.dtype : update.elements.dtype;
  auto* row = static_cast<uint4*>(has_residual ? norm.residual.data : update.elements.data) +
              grid_row() * width / Octet::size;
  const auto* gains = static_cast<const float*>(norm.gains.data);
  const bool has_gains = Usual || gains != nullptr;
  const auto gains_at = [&](Slot slot) {
    return !has_gains ? Octet{{1, 1, 1, 1, 1, 1, 1, 1}}
                      : Octet::load(gains, DType::f32, slot.column);
  };
  Octet only_gains;
  if constexpr (Held == 1) {
    share.for_each([&](Slot slot) { only_gains = gains_at(slot); });
  } else {
    prefetch_vector(gains, width);
  }
  prefetch_vector(update.column_scales, width);
  const MixtureReader experts(update);
  if constexpr (!Usual) experts.fetch_choices();
  await_inputs();
  HeldWords sums(share, row);
  const auto addends = read_row<!Usual>(share, RowReader(update));

  float squares = 0;
  share.for_each([&](Slot slot) {
    Octet x = Octet::unpack(dtype, has_residual ? sums.get(slot) : uint4{});
    if (update.elements.data != nullptr) {
      Octet addend = addends(slot);
      if constexpr (!Usual) experts.add_to<Held == 1 ? 8 : 2>(addend, slot.column);
#pragma unroll
      for (int i = 0; i < Octet::size; ++i) x[i] = fmaf(norm.factor, addend[i], x[i]);
      sums.set(slot, x.pack(dtype));
      x = Octet::unpack(dtype, x.pack(dtype));
    }
#pragma unroll
    for (const float value : x.values) squares = fmaf(value, value, squares);
  });

  const float mean_square = reduce_block(squares, Sum{}) / static_cast<float>(width);
  const float factor = !has_gains ? 1 : rsqrtf(mean_square + norm.epsilon);
  write_row<Kind>(share, out, [&](Slot slot) {
    Octet x = Octet::unpack(dtype, sums.get(slot));
    const Octet own_gains = Held == 1 ? only_gains : gains_at(slot);
#pragma unroll
    for (int i = 0; i < Octet::size; ++i) x[i] *= factor * own_gains[i];
    return x;
  });
}

/// A block for each row.
__global__ void __launch_bounds__(row_threads)
    mean_squares_kernel(const __grid_constant__ Result qkv, int q_width, int k_width, float factor,
                        float* out) {
  await_inputs();
  const RowReader reader(qkv);
  const uint4* words = reader.words();
  const auto mean_square = [&](int first, int width) {
    float squares = 0;
    for (int at = first + threadIdx.x * Octet::size; at < first + width;
         at += row_threads * Octet::size) {
      const Octet x = reader.finish(words == nullptr ? uint4{} : words[at / Octet::size], at);
#pragma unroll
      for (const float value : x.values) squares = fmaf(value, value, squares);
    }
    return factor * reduce_block(squares, Sum{}) / static_cast<float>(width);
  };
  const float q = mean_square(0, q_width);
  const float k = mean_square(q_width, k_width);
  if (threadIdx.x >= mean_square_columns) return;
  out[grid_row() * mean_square_columns + threadIdx.x] = threadIdx.x == 0   ? q
                                                        : threadIdx.x == 1 ? k
                                                                           : 0;
}

}  // namespace

void norm(const Norm& args, const Operand& out, cudaStream_t stream) {
  const bool is_usual = args.residual && args.gains && args.update.bias == nullptr &&
                        args.update.mixture.outputs == nullptr;
  launch_whole_rows(out, has_many_rows(out) && is_usual,
                    [&](auto kind, auto held, const Launch& launch) {
                      launch_early(is_usual ? norm_kernel<kind.value, held.value, true>
                                            : norm_kernel<kind.value, held.value, false>,
                                   launch, stream, args, out);
                    });
}

void mean_squares(const Result& qkv, int q_width, int k_width, float factor, const TensorView& out,
                  cudaStream_t stream) {
  launch_early(mean_squares_kernel, {static_cast<unsigned>(out.shape[0]), row_threads}, stream, qkv,
               q_width, k_width, factor, out.as<float>());
}

}  // namespace octavo::ops::cuda
