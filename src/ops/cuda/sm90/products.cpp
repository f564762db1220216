#include "device/cuda/runtime.h"
#include "ops/cuda/hopper_products.h"
#include "ops/cuda/sm90/streamed_product.h"
#include "ops/cuda/sm90/tiled_product.h"

namespace octavo::ops::cuda {
namespace {

/// cuBLASLt has smaller tiles to choose from. What a gate saves makes up for more than the other
/// endings do, which gain only once the output outgrows L2.
bool beats_cublaslt(const sm90::Tiles& tiles, sm90::Ending ending) {
  if (ending == sm90::Ending::gate) return tiles.filling() >= 0.8;
  return tiles.filling() >= 0.9 && tiles.count() > 3 * tiles.pairs;
}

/// Whether the tensor cores can take the elements as they are, with every scale applied afterwards.
bool scales_after_summing(const CudaMatrix& weights) {
  return weights.method == Method::plain || weights.method == Method::scaled_later;
}

sm90::Factors factors_of(const Operand& x, const CudaMatrix& weights) {
  return {.x = x,
          .weights = weights.elements,
          .token_scales = x.scales,
          .weight_scales = weights.scales.as<float>(),
          .scale = weights.method == Method::plain ? 1 : weights.damping(),
          .next_weights = weights.next};
}

class Products final : public HopperProducts {
 public:
  explicit Products(const device::Driver& driver)
      : multiprocessors_(
            device::cuda::attribute(cudaDevAttrMultiProcessorCount, driver.device().index)),
        partials_(driver, DType::f32,
                  {multiprocessors_, sm90::Shares::tile_rows, sm90::max_streamed_tokens}) {}

  std::optional<Result> linear(const Operand& x, const CudaMatrix& weights, const TensorView& out,
                               cudaStream_t stream) override {
    if (out.dtype != DType::f32 && tiled(x, weights, sm90::Ending::store, out, stream)) return out;
    if (x.shape[0] > sm90::max_streamed_tokens || !scales_after_summing(weights)) return {};
    const bool may_split = out.dtype != DType::f32 && out.shape[1] % 8 == 0;
    const auto shares =
        sm90::Shares::of(weights.elements, multiprocessors_, may_split ? Result::max_splits : 1);
    Result result = out;
    if (shares.splits > 1) {
      result.partials = partials_.as<float>();
      result.splits = shares.splits;
    }
    sm90::multiply_streamed(factors_of(x, weights), shares,
                            shares.splits > 1 ? TensorView(partials_) : out, stream);
    return result;
  }

  bool add_linear(const Operand& x, const CudaMatrix& weights, const TensorView& residual,
                  cudaStream_t stream) override {
    return tiled(x, weights, sm90::Ending::add, residual, stream);
  }

  bool gated_linear(const Operand& x, const CudaMatrix& weights, const TensorView& out,
                    cudaStream_t stream) override {
    return tiled(x, weights, sm90::Ending::gate, out, stream);
  }

 private:
  bool tiled(const Operand& x, const CudaMatrix& weights, sm90::Ending ending,
             const TensorView& out, cudaStream_t stream) const {
    if (!scales_after_summing(weights) || out.shape[1] % 8 != 0) return false;
    const auto tiles = sm90::Tiles::of(x, weights.elements, multiprocessors_);
    if (!beats_cublaslt(tiles, ending)) return false;
    sm90::multiply_tiled(factors_of(x, weights), tiles, ending, out, stream);
    return true;
  }

  int multiprocessors_;
  device::Tensor partials_;  ///< a split product has at most one share for each multiprocessor
};

}  // namespace

std::unique_ptr<HopperProducts> HopperProducts::make(const device::Driver& driver) {
  return std::make_unique<Products>(driver);
}

}  // namespace octavo::ops::cuda
