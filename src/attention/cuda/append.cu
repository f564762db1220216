#include "attention/backend.h"
#include "attention/cuda/params.h"
#include "device/cuda/cache_write.cuh"
#include "device/cuda/early_start.cuh"
#include "device/cuda/launch.h"
#include "device/cuda/ptx.cuh"

namespace octavo::attention::cuda {
namespace {

struct AppendParams {
  Pages cache;
  Rows k;
  Rows v;
  DType dtype;
  const std::int64_t* slots;
  std::int64_t slot_stride;
};

constexpr int threads = 128;

/// A block for each token, a thread for each eight channels.
__global__ void __launch_bounds__(threads) append_kernel(const __grid_constant__ AppendParams p) {
  // Other layers have pushed the scales out of L2, and each would otherwise be waited for in turn.
  if (p.cache.k_scale.per_head != nullptr) prefetch_to_l2(p.cache.k_scale.per_head);
  if (p.cache.v_scale.per_head != nullptr) prefetch_to_l2(p.cache.v_scale.per_head);
  device::cuda::await_inputs();  // and attention, which usually follows, may start early too
  const int token = static_cast<int>(blockIdx.x);
  const std::int64_t slot = p.slots[token * p.slot_stride];
  const int width = p.cache.kv_heads * p.cache.head_dim;
  for (int i = static_cast<int>(threadIdx.x) * Octet::size; i < width; i += threads * Octet::size) {
    const int head = i / p.cache.head_dim;
    const int channel = i % p.cache.head_dim;
    const Octet key = Octet::load(p.k.data, p.dtype, p.k.offset(token, head) + channel);
    const Octet value = Octet::load(p.v.data, p.dtype, p.v.offset(token, head) + channel);
    HeadWriter(p.cache, Half::k, slot, head).write(channel, key);
    HeadWriter(p.cache, Half::v, slot, head).write(channel, value);
  }
}

}  // namespace

void append(const KvCache& cache, const TensorView& k, const TensorView& v, const TensorView& slots,
            Stream stream) {
  const AppendParams params{.cache = Pages::of("attention.append", cache),
                            .k = Rows::of(k),
                            .v = Rows::of(v),
                            .dtype = k.dtype,
                            .slots = slots.as<std::int64_t>(),
                            .slot_stride = slots.strides[0]};
  require_aligned("attention.append", "k", k);
  require_aligned("attention.append", "v", v);
  const device::cuda::DeviceScope scope(k.device.index);
  const auto tokens = static_cast<unsigned>(k.shape[0]);
  device::cuda::launch_early(append_kernel, {dim3(tokens), threads}, device::cuda::native(stream),
                             params);
}

}  // namespace octavo::attention::cuda
