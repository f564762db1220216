#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string_view>

namespace octavo {

/// Element formats. `e4m3` is the finite OCP variant (PyTorch's `float8_e4m3fn`). A `boolean` is a
/// byte that is true unless it is 0.
enum class DType : std::uint8_t { f32, f16, bf16, e4m3, e5m2, i32, i64, boolean };

/// Bytes per element.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::e4m3:
    case DType::e5m2: return 1;
    case DType::f16:
    case DType::bf16: return 2;
    case DType::f32:
    case DType::i32: return 4;
    case DType::i64: return 8;
  }
  return 0;
}

/// "float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int32", "int64" or "bool".
std::string_view name_of(DType dtype);

/// The inverse of `name_of`.
DType parse_dtype(std::string_view name);

/// Where memory lives and kernels run.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  constexpr bool is_cuda() const { return kind == Kind::cuda; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// A queue of device work, not owned: a `cudaStream_t` on CUDA. CPU calls finish before returning.
struct Stream {
  void* handle = nullptr;
};

/// A strided window on memory that someone else owns. A view of rank 0 stands for "absent".
struct TensorView {
  static constexpr int max_rank = 5;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device = {};
  int rank = 0;
  std::array<std::int64_t, max_rank> shape = {};
  std::array<std::int64_t, max_rank> strides = {};  ///< in elements

  /// A dense row-major view.
  static TensorView dense(void* data, DType dtype, Device device,
                          std::initializer_list<std::int64_t> shape);

  explicit operator bool() const { return rank > 0; }
  std::int64_t elements() const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  /// Keeps the indices [begin, begin + count) of one axis.
  TensorView slice(int axis, std::int64_t begin, std::int64_t count) const;
  /// Fixes one axis at `index` and drops it.
  TensorView select(int axis, std::int64_t index) const;
  /// Exchanges two axes.
  TensorView transpose(int first, int second) const;
  /// Views the last axis as [n / inner, inner].
  TensorView split_last(std::int64_t inner) const;
};

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);
/// Prints, for example, `bfloat16[3, 32, 128] on cuda:0`.
std::ostream& operator<<(std::ostream& out, const TensorView& view);

}  // namespace octavo
