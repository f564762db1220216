#include "octavo/kv_cache.h"

#include <cmath>
#include <limits>
#include <ostream>

#include "core/check.h"

namespace octavo {
namespace {

void check_scale(const char* name, const Scale& scale, const TensorView& k) {
  require(std::isfinite(scale.value) && scale.value > 0, "kv_cache: ", name, " is ", scale.value,
          ", but it must be positive and finite");
  const TensorView& heads = scale.per_head;
  if (!heads) return;
  require(heads.rank == 1 && heads.shape[0] == k.shape[2] && heads.dtype == DType::f32 &&
              heads.device == k.device && heads.data != nullptr,
          "kv_cache: a per-head ", name, " must be float32[", k.shape[2], "] on ", k.device,
          ", but it is ", heads);
  if (heads.device.is_cuda()) return;  // reading it would wait for the device
  for (int head = 0; head < heads.shape[0]; ++head) {
    const float value = heads.as<float>()[head * heads.strides[0]];
    require(std::isfinite(value) && value > 0, "kv_cache: ", name, " of head ", head, " is ", value,
            ", but it must be positive and finite");
  }
}

}  // namespace

CacheSpec KvCache::spec() const {
  require(k.rank == 4, "kv_cache: k must be [pages, slots, kv_heads, head_dim], but it is ", k);
  require(v.rank == 4 && v.dtype == k.dtype && v.device == k.device, "kv_cache: k is ", k,
          ", but v is ", v);
  require(size_of(k.dtype) <= 2, "kv_cache: the format must be fp8_e4m3, fp8_e5m2, bfloat16 or ",
          "float16, but it is ", k.dtype);
  for (int axis = 0; axis < 4; ++axis) {
    require(v.shape[axis] == k.shape[axis], "kv_cache: k is ", k, ", but v is ", v);
    require(k.shape[axis] > 0 && k.shape[axis] <= std::numeric_limits<int>::max(),
            "kv_cache: every axis needs 1 to 2^31 - 1 entries, but k is ", k);
    require(k.shape[axis] == 1 || k.strides[axis] == v.strides[axis], "kv_cache: k and v must ",
            "have the same strides, but axis ", axis, " has ", k.strides[axis], " and ",
            v.strides[axis]);
  }
  require(k.strides[3] == 1, "kv_cache: head_dim must be contiguous, but its stride is ",
          k.strides[3]);
  require(k.data != nullptr && v.data != nullptr, "kv_cache: k or v has no data");
  check_scale("k_scale", k_scale, k);
  check_scale("v_scale", v_scale, k);
  return {.device = k.device,
          .dtype = k.dtype,
          .num_pages = k.shape[0],
          .page_size = static_cast<int>(k.shape[1]),
          .num_kv_heads = static_cast<int>(k.shape[2]),
          .head_dim = static_cast<int>(k.shape[3])};
}

std::ostream& operator<<(std::ostream& out, const CacheSpec& spec) {
  return out << spec.dtype << '[' << spec.num_pages << ", " << spec.page_size << ", "
             << spec.num_kv_heads << ", " << spec.head_dim << "] on " << spec.device;
}

}  // namespace octavo
