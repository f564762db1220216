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
  Choice(Device device, const Queue& queue, bool library_scales_blocks)
      : multiprocessors_(device::cuda::attribute(cudaDevAttrMultiProcessorCount, device.index)),
        queue_(queue),
        library_scales_blocks_(library_scales_blocks) {}

  ScratchNeed need() const override {
    return ScratchNeed::of_tensor(DType::f32, partial_rows(), Streamed::tile_rows);
  }

  std::optional<Result> multiply(const Gemm& gemm, const TensorView& out,
                                 Scratch& scratch) const override {
    if (out.dtype != DType::f32 && suits_tiles(gemm, EpilogueKind::store)) {
      tiled(gemm, {.kind = EpilogueKind::store, .out = {out}});
      return Result{out};
    }
    if (!suits_stream(gemm)) return {};

    const Shares shares = plain_shares(gemm, out.dtype != DType::f32);
    if (shares.splits.value() == 1) {
      queue_.launch(out, multiply_streamed, gemm, shares, out);
      return Result{out};
    }
    const TensorView partials = scratch.tensor(DType::f32, partial_rows(), Streamed::tile_rows);
    queue_.launch(out, multiply_streamed, gemm, shares, partials);
    return Result{
        .elements = out, .partials = partials.as<float>(), .splits = shares.splits.value()};
  }

  bool rounds(const Gemm& gemm) const override {
    if (gemm.weights.method != Method::block_scaled ||
        gemm.x.rows() > Streamed::max_rounding_tokens)
      return false;
    const Shares shares = plain_shares(gemm, true);
    return shares.count == shares.blocks &&
           ceil_div(shares.steps, shares.splits.value()) <= Streamed::max_rounding_steps;
  }

  bool add(const Gemm& gemm, const TensorView& residual) const override {
    if (!suits_tiles(gemm, EpilogueKind::add)) return false;
    tiled(gemm, {.kind = EpilogueKind::add, .out = {residual}});
    return true;
  }

  bool gates(const Gemm& gemm, Rounding rounding) const override {
    // A short last group would take its scale from the next expert's weights too.
    if (rounding == Rounding::per_group && gemm.weights.outputs / 2 % group_columns != 0)
      return false;
    if (suits_tiles(gemm, EpilogueKind::gate)) return true;
    if (!suits_stream(gemm) || !has_whole_halves(gemm.weights)) return false;
    // Rounding by row takes a pass of its own anyway, which may as well apply the gate, unless that
    // keeps many rows waiting.
    const bool has_experts = gemm.groups.list != nullptr;
    if (rounding == Rounding::per_row &&
        (has_experts || gemm.x.rows() <= h100.most_rows_of_gating_pass))
      return false;
    const Shares shares = gated_shares(gemm);
    const double least_waves = has_experts ? h100.least_gated_expert_waves : h100.least_gated_waves;
    return shares.count >= least_waves * multiprocessors_;
  }

  bool gates_into(Rounding rounding) const override { return rounding != Rounding::per_row; }

  void gate(const Gemm& gemm, Activation activation, const Operand& out) const override {
    if (suits_tiles(gemm, EpilogueKind::gate)) {
      tiled(gemm, {.kind = EpilogueKind::gate, .activation = activation, .out = out});
    } else {
      queue_.launch(out.elements, gate_streamed, gemm, gated_shares(gemm), StreamedGate{activation},
                    out);
    }
  }

 private:
  /// A split GEMM has at most one share for each multiprocessor.
  int partial_rows() const { return multiprocessors_ * Streamed::max_tokens; }

  /// For what the tiled GEMM has declined.
  bool suits_stream(const Gemm& gemm) const {
    if (gemm.groups.list != nullptr || gemm.x.rows() <= Streamed::max_tokens) return true;
    if (gemm.weights.method != Method::block_scaled) return false;
    // With block scales, cuBLASLt does not split the depth where tiles are few.
    return !library_scales_blocks_ ||
           Streamed::shares(gemm, gemm.weights.outputs, multiprocessors_, Result::max_splits)
                   .splits.value() > 1;
  }

  Shares plain_shares(const Gemm& gemm, bool may_leave_partials) const {
    const int outputs = gemm.weights.outputs;
    const bool may_split = may_leave_partials && gemm.groups.list == nullptr && outputs % 8 == 0;
    return Streamed::shares(gemm, outputs, multiprocessors_, may_split ? Result::max_splits : 1);
  }

  Shares gated_shares(const Gemm& gemm) const {
    return Streamed::shares(gemm, gemm.weights.outputs / 2, multiprocessors_, 1);
  }

  bool suits_tiles(const Gemm& gemm, EpilogueKind kind) const {
    const bool has_blocks = gemm.weights.method == Method::block_scaled;
    if (kind == EpilogueKind::gate ? !has_whole_halves(gemm.weights)
                                   : gemm.weights.outputs % 8 != 0)
      return false;
    if (gemm.groups.list != nullptr) return gemm.groups.max_rows > Streamed::max_tokens;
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
  bool library_scales_blocks_;
};

}  // namespace

bool HopperGemms::are_built() { return true; }

std::unique_ptr<HopperGemms> HopperGemms::make(Device device, const Queue& queue,
                                               bool library_scales_blocks) {
  return std::make_unique<Choice>(device, queue, library_scales_blocks);
}

}  // namespace octavo::ops::cuda
