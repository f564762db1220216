#include "ops/comparison.h"

#include "device/cpu/threads.h"
#include "ops/cpu/kernels.h"

namespace octavo::ops {

void compare_on_cpu(const TensorView& reference, const TensorView& logits,
                    const TensorView& targets, Comparison* out) {
  const auto kernels = device::kernels_for<cpu::RowKernels>(device::choose_isa());
  const auto compare_row = [&](std::int64_t row, int /*thread*/) {
    out[row] = kernels.compare(cpu::row_of(reference, row), cpu::row_of(logits, row),
                               logits.shape[1], targets.as<std::int32_t>()[row]);
  };
  device::parallel_for(device::thread_count(), logits.shape[0], compare_row);
}

}  // namespace octavo::ops
