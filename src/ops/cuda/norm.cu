// The residual's sum and its RMS norm, with the sum of a token's experts on the way.

#include "ops/cuda/kernels.h"
#include "ops/cuda/quick_norm.cuh"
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
    const float weight = shared_weight(result_, grid_row());
    if (threadIdx.x == 0) weight_of_shared() = weight;
    if (threadIdx.x < max_top_k) {
      const std::int64_t index = grid_row() * mixture.top_k + threadIdx.x;
      choices()[threadIdx.x] =
          static_cast<int>(threadIdx.x) < mixture.top_k
              ? Choice{__ldcg(mixture.rows + index), __ldcg(mixture.weights + index)}
              : Choice{-1, 0};
    }
    __syncthreads();  // the choices and that weight are in shared memory
  }

  /// `sum` starts as the shared expert's. Loads `AtOnce` experts' octets before it adds any.
  template <int AtOnce>
  __device__ __forceinline__ void add_to(Octet& sum, int column) const {
    static_assert(max_top_k % AtOnce == 0);
    const auto* outputs = static_cast<const uint4*>(result_.mixture.outputs) + column / Octet::size;
    const std::int64_t stride = result_.elements.shape[1] / Octet::size;
#pragma unroll
    for (float& value : sum.values) value *= weight_of_shared();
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

  __device__ __forceinline__ static float& weight_of_shared() {
    __shared__ float memory;
    return memory;
  }

  const Result& result_;
};

/// A block for each row. Without a residual, the sum goes to the update's elements. The `Usual`
/// kernel takes no mixture and keeps no plain output either, which would cost it registers.
template <Rounding Kind, int Held, bool Usual>
__global__ void __launch_bounds__(max_row_threads)
    norm_kernel(const __grid_constant__ Norm norm, const __grid_constant__ Operand out) {
  const RowShare<Held> share(out.elements);
  const Result& update = norm.update;
  const int width = static_cast<int>(out.width());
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
    if constexpr (!Usual) keep_plain<Kind>(out, slot.column, x);
    return x;
  });
}

/// A block for each row, and a thread for each octet.
template <Rounding Kind, DType Type, template <DType> class Update, int Registers>
__global__ void __maxnreg__(Registers)
    quick_norm_kernel(const __grid_constant__ Norm norm, const __grid_constant__ Operand out) {
  __shared__ WarpValues squares;
  if (threadIdx.x < quick_norm_warps) squares.values[threadIdx.x] = 0;
  const auto column = static_cast<int>(threadIdx.x) * Octet::size;
  QuickNorm<Type, Update<Type>> own(norm, {grid_row(), column, column < out.width()});
  const RowShare<1> share(out.elements);
  __syncthreads();  // the squares are zeros
  await_inputs();
  const Octet x = own.compute(squares, static_cast<int>(threadIdx.x / warp_size));
  if (norm.update.elements.data != nullptr) own.store_residual();
  write_row<Kind>(share, out, [&](Slot) { return x; });
  keep_plain<Kind>(out, column, x);
}

template <template <DType> class Update, int Registers = quick_norm_registers>
void launch_quick_norm(const Norm& norm, const Operand& out, cudaStream_t stream) {
  with_rounding(out.format.rounding, [&](auto kind) {
    launch_early(norm.residual.dtype == DType::bf16
                     ? quick_norm_kernel<kind.value, DType::bf16, Update, Registers>
                     : quick_norm_kernel<kind.value, DType::f16, Update, Registers>,
                 thread_for_each_octet(out), stream, norm, out);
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

void norm(const Norm& args, const Operand& out, bool is_invariant, cudaStream_t stream) {
  const Result& update = args.update;
  const bool has_mixture = update.mixture.outputs != nullptr;
  if (is_usual_norm(args) && !update && !is_invariant && suits_norm_rows(out))
    return norm_rows(args.residual, args.gains, args.epsilon, out, stream);
  // Then one octet a thread already keeps many loads in flight, however many rows there are.
  const bool has_many_terms = has_mixture || update.splits > 0;
  if (is_usual_norm(args) && (has_many_terms || is_invariant || !has_many_rows(out)) &&
      out.width() <= quick_norm_threads * Octet::size) {
    // The same sums as for few rows, in blocks that hide each other's waits.
    if (has_many_rows(out) && update.is_settled())
      return launch_quick_norm<PendingSettledResult, lean_norm_registers>(args, out, stream);
    if (!has_mixture) return launch_quick_norm<PendingResult>(args, out, stream);
    if (update.mixture.top_k <= PendingMixture<DType::bf16>::most_choices) {
      if (update.is_blank) return launch_quick_norm<PendingMixture>(args, out, stream);
      return update.mixture.is_shared_new
                 ? launch_quick_norm<PendingNewSharedMixture>(args, out, stream)
                 : launch_quick_norm<PendingSharedMixture>(args, out, stream);
    }
  }
  launch_whole_rows(out, (is_invariant || out.rows() > most_wide_blocks) && !has_many_terms,
                    [&](auto kind, auto held, const Launch& launch) {
                      launch_early(is_usual_norm(args) && !has_mixture && !out.plain
                                       ? norm_kernel<kind.value, held.value, true>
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
