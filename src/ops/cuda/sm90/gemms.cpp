// Which of Hopper's GEMMs takes a shape.

#include "ops/cuda/costs.h"
#include "ops/cuda/hopper_gemms.h"
#include "ops/cuda/sm90/streamed_gemm.h"
#include "ops/cuda/sm90/tiled_gemm.h"

namespace octavo::ops::cuda {
namespace {

using namespace sm90;

class Choice final : public HopperGemms {
 public:
  Choice(Device device, const Queue& queue)
      : multiprocessors_(device::cuda::attribute(cudaDevAttrMultiProcessorCount, device.index)),
        queue_(queue) {}

  ScratchNeed need() const override {
    return ScratchNeed::of_tensor(DType::f32, partial_rows(), Shares::tile_rows);
  }

  std::optional<Result> multiply(const Gemm& gemm, const TensorView& out,
                                 Scratch& scratch) const override {
    if (out.dtype != DType::f32 && suits_tiles(gemm, EpilogueKind::store)) {
      tiled(gemm, {.kind = EpilogueKind::store, .out = {out}});
      return Result{out};
    }
    const bool is_grouped = gemm.groups.list != nullptr;
    const bool is_ours_alone = is_grouped || gemm.weights.method == Method::block_scaled;
    if (!is_ours_alone && gemm.x.rows() > Shares::max_tokens) return {};

    const bool may_split = !is_grouped && out.dtype != DType::f32 && out.shape[1] % 8 == 0;
    const auto shares = Shares::of(gemm, multiprocessors_, may_split ? Result::max_splits : 1);
    if (shares.splits == 1) {
      queue_.launch(out, multiply_streamed, gemm, shares, out);
      return Result{out};
    }
    const TensorView partials = scratch.tensor(DType::f32, partial_rows(), Shares::tile_rows);
    queue_.launch(out, multiply_streamed, gemm, shares, partials);
    return Result{.elements = out, .partials = partials.as<float>(), .splits = shares.splits};
  }

  bool add(const Gemm& gemm, const TensorView& residual) const override {
    if (!suits_tiles(gemm, EpilogueKind::add)) return false;
    tiled(gemm, {.kind = EpilogueKind::add, .out = {residual}});
    return true;
  }

  bool gates(const Gemm& gemm) const override { return suits_tiles(gemm, EpilogueKind::gate); }

  void gate(const Gemm& gemm, Activation activation, const Operand& out) const override {
    tiled(gemm, {.kind = EpilogueKind::gate, .activation = activation, .out = out});
  }

 private:
  /// A split GEMM has at most one share for each multiprocessor.
  int partial_rows() const { return multiprocessors_ * Shares::max_tokens; }

  bool suits_tiles(const Gemm& gemm, EpilogueKind kind) const {
    const bool has_blocks = gemm.weights.method == Method::block_scaled;
    const int gate_multiple = has_blocks ? 2 * group_columns : 16;
    if (gemm.weights.outputs % (kind == EpilogueKind::gate ? gate_multiple : 8) != 0) return false;
    if (gemm.groups.list != nullptr) return gemm.groups.max_rows > Shares::max_tokens;
    const auto tiles = Tiles::of(gemm, multiprocessors_);
    if (has_blocks) return tiles.filling() >= h100.least_block_filling;
    if (kind == EpilogueKind::gate) return tiles.filling() >= h100.least_gated_filling;
    return tiles.filling() >= h100.least_filling && tiles.count() > h100.least_waves * tiles.pairs;
  }

  void tiled(const Gemm& gemm, const TiledEpilogue& epilogue) const {
    queue_.launch(gemm.x.elements, multiply_tiled, gemm, Tiles::of(gemm, multiprocessors_),
                  epilogue);
  }

  int multiprocessors_;
  Queue queue_;
};

}  // namespace

bool HopperGemms::are_built() { return true; }

std::unique_ptr<HopperGemms> HopperGemms::make(Device device, const Queue& queue) {
  return std::make_unique<Choice>(device, queue);
}

}  // namespace octavo::ops::cuda
