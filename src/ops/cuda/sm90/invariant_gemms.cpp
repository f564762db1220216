// Hopper's GEMMs where a row's bits must not depend on the other rows.
//
// Without splits, the streamed and the tiled kernel add the same products in the same order, and
// scale and gate them alike. So the number of rows may choose between the two, and nothing else.

#include "ops/cuda/costs.h"
#include "ops/cuda/hopper_gemms.h"
#include "ops/cuda/sm90/streamed_gemm.h"
#include "ops/cuda/sm90/tiled_gemm.h"

namespace octavo::ops::cuda {
namespace {

using namespace sm90;

class InvariantChoice final : public HopperGemms {
 public:
  InvariantChoice(Device device, const Queue& queue)
      : multiprocessors_(device::cuda::attribute(cudaDevAttrMultiProcessorCount, device.index)),
        queue_(queue) {}

  ScratchNeed need() const override { return {}; }

  std::optional<Result> multiply(const Gemm& gemm, const TensorView& out,
                                 Scratch& /*scratch*/) const override {
    if (out.dtype != DType::f32 && gemm.weights.outputs % 8 == 0 && suits_tiles(gemm)) {
      tiled(gemm, {.kind = EpilogueKind::store, .out = {out}});
    } else {
      queue_.launch(out, multiply_streamed, gemm, plain_shares(gemm), out);
    }
    return Result{out};
  }

  bool rounds(const Gemm& /*gemm*/) const override { return false; }

  /// The epilogue rounds the GEMM, and L2 the sum, just as a store and the next norm would.
  bool add(const Gemm& gemm, const TensorView& residual) const override {
    if (gemm.weights.outputs % 8 != 0 || !suits_tiles(gemm)) return false;
    tiled(gemm, {.kind = EpilogueKind::add, .out = {residual}});
    return true;
  }

  bool gates(const Gemm& gemm, Rounding /*rounding*/) const override {
    return has_whole_halves(gemm.weights);
  }
  bool gates_into(Rounding rounding) const override { return rounding == Rounding::none; }

  void gate(const Gemm& gemm, Activation activation, const Operand& out) const override {
    if (suits_tiles(gemm)) {
      tiled(gemm, {.kind = EpilogueKind::gate, .activation = activation, .out = out});
    } else {
      queue_.launch(out.elements, gate_streamed, gemm, shares_of(gemm, gemm.weights.outputs / 2),
                    StreamedGate{.activation = activation, .is_rough = true}, out);
    }
  }

 private:
  Shares shares_of(const Gemm& gemm, int outputs) const {
    return Streamed::shares(gemm, outputs, multiprocessors_, 1);
  }

  /// Half tiles stand in for split-K, where whole ones would leave most multiprocessors idle.
  Shares plain_shares(const Gemm& gemm) const {
    const int outputs = gemm.weights.outputs;
    const Shares whole = shares_of(gemm, outputs);
    if (gemm.groups.list != nullptr || 2 * whole.count > multiprocessors_) return whole;
    return Streamed::shares(gemm, outputs, multiprocessors_, 1, Streamed::tile_rows / 2);
  }

  bool suits_tiles(const Gemm& gemm) const {
    if (gemm.groups.list != nullptr) return gemm.groups.max_rows > Streamed::max_tokens;
    return Tiles::of(gemm, multiprocessors_).filling() >= h100.least_filling_over_stream;
  }

  void tiled(const Gemm& gemm, const TiledEpilogue& epilogue) const {
    queue_.launch(gemm.x.elements, multiply_tiled, gemm, Tiles::of(gemm, multiprocessors_),
                  epilogue);
  }

  int multiprocessors_;
  Queue queue_;
};

}  // namespace

std::unique_ptr<HopperGemms> HopperGemms::make_invariant(Device device, const Queue& queue) {
  return std::make_unique<InvariantChoice>(device, queue);
}

}  // namespace octavo::ops::cuda
