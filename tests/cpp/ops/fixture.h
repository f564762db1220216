#pragma once

// What every ops test stands on: one device's `Ops`, and tensors that cross to and from it.

#include <gtest/gtest.h>
#include <omp.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/check.h"
#include "device/tensor.h"
#include "ops/decoded.h"
#include "ops/ops.h"
#include "ops/weights.h"

namespace octavo::ops::testing {

using Shape = std::initializer_list<std::int64_t>;

/// A loop over fewer elements is not worth waking other threads for.
constexpr std::int64_t parallel_elements = 1 << 16;

/// Bell-shaped values that `dtype` holds exactly.
std::vector<float> random_values(std::int64_t count, DType dtype, std::uint64_t seed,
                                 float deviation = 1);

std::vector<float> rounded_to(DType dtype, std::vector<float> values);

/// Each value's nearest multiple of `step`. Sums of such values are exact in any order.
std::vector<float> on_grid(float step, std::vector<float> values);

/// The RMS norm of each row of `sums`, times `gains`.
std::vector<double> rms_norm(const std::vector<float>& sums, const std::vector<float>& gains,
                             double epsilon);

/// The largest relative error of one rounding to `dtype`.
double rounding_error(DType dtype);

/// Whether each element is within `relative` × its expected size + `absolute`.
::testing::AssertionResult all_close(const std::vector<float>& actual,
                                     const std::vector<double>& expected, double relative,
                                     double absolute);

/// Sets OpenMP's thread count while it lives.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) : before_(omp_get_max_threads()) {
    omp_set_num_threads(threads);
  }
  ThreadCount(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_;
};

/// The parameters are the device's name and the weights' type.
class OpsTest : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 protected:
  /// Frees the device memory that was taken while it lived, and checks the scratches in that.
  class Case {
   public:
    Case(OpsTest& test, const std::string& description);
    Case(const Case&) = delete;
    ~Case();

   private:
    OpsTest& test_;
    ::testing::ScopedTrace trace_;
    std::size_t allocations_;
    std::size_t scratches_;
  };

  void SetUp() override;
  void TearDown() override { check_scratches(0); }

  bool on_cpu() const { return std::get<0>(GetParam()) == "cpu"; }
  DType weight_dtype() const { return std::get<1>(GetParam()); }
  DType activation_dtype() const { return ops->activation_dtype(); }

  /// The cases for every device, followed on the CPU by those that only it supports.
  template <class T>
  std::vector<T> cases(std::vector<T> everywhere, const std::vector<T>& cpu_only) const {
    if (on_cpu()) everywhere.insert(everywhere.end(), cpu_only.begin(), cpu_only.end());
    return everywhere;
  }

  /// And followed on a GPU by those that only it has, or that would take a CPU too long.
  template <class T>
  std::vector<T> gpu_cases(std::vector<T> everywhere, const std::vector<T>& gpu_only) const {
    if (!on_cpu()) everywhere.insert(everywhere.end(), gpu_only.begin(), gpu_only.end());
    return everywhere;
  }

  /// The CPU never rounds activations.
  std::vector<InputFormat> input_formats() const;

  // Device memory lasts until the test ends, or the `Case` in which it was taken.

  template <class T>
  T* upload(const std::vector<T>& values) {
    return static_cast<T*>(upload_bytes(values.data(), values.size() * sizeof(T)));
  }

  template <class T>
  std::vector<T> download(const T* source, std::int64_t count) {
    std::vector<T> values(count);
    download_bytes(values.data(), source, count * sizeof(T));
    return values;
  }

  template <class T>
  TensorView indices(const std::vector<T>& values) {
    return TensorView::dense(upload(values), sizeof(T) == 8 ? DType::i64 : DType::i32,
                             driver_->device(), {std::ssize(values)});
  }

  TensorView tensor(const std::vector<float>& values, DType dtype, Shape shape);
  /// float32, or absent if there are no values.
  TensorView floats(const std::vector<float>& values);
  /// Followed by NaN, up to a multiple of `row_multiple` rows.
  TensorView activations(std::vector<float> values, std::int64_t rows, std::int64_t width);
  /// Full of NaN.
  TensorView blank(DType dtype, Shape shape);
  /// Full of NaN, and with just this room. Writing past what was taken from it fails the test.
  Scratch& scratch_for(ScratchNeed need);
  /// Full of NaN.
  Operand blank_operand(InputFormat format, std::int64_t rows, std::int64_t width);

  std::vector<float> read(const TensorView& dense);
  Decoded decode(const Operand& x) { return decode(x, 0, x.rows()); }
  Decoded decode(const Operand& x, std::int64_t first_row, std::int64_t rows);

  /// Loads float32 values as `format`, which is the model's 16-bit type unless it is given.
  std::unique_ptr<Matrix> matrix(const std::vector<float>& values, std::int64_t rows,
                                 std::int64_t columns, std::optional<WeightFormat> format = {});

  /// 16-bit weights and an input, whose GEMM gives exactly `sums` [rows, width].
  struct Selection {
    std::unique_ptr<Matrix> weights;
    TensorView x;
  };
  Selection selection(const std::vector<float>& sums, int rows, int width, int min_depth = 8);

  /// Runs `check` with new `ops` and `maker` for each way in which the device can treat FP8
  /// weights.
  void for_each_generation(const std::function<void()>& check);

  /// Ops for `threads` CPU threads.
  std::unique_ptr<Ops> cpu_ops_with(int threads) const;

  const device::Driver& driver() const { return *driver_; }
  Stream stream() const { return *stream_; }

 private:
  struct GuardedScratch {
    Scratch scratch;
    const std::uint8_t* temporary_end;
  };

  void open_ops();
  /// Checks and forgets those from `first` on.
  void check_scratches(std::size_t first);
  std::uint8_t* allocate_nans(std::size_t bytes);
  void* upload_bytes(const void* source, std::size_t bytes);
  void download_bytes(void* target, const void* source, std::size_t bytes);

  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  std::vector<device::Allocation> memory_;
  std::deque<GuardedScratch> scratches_;

 protected:
  std::unique_ptr<MatrixMaker> maker;
  std::unique_ptr<Ops> ops;  // last, so that it goes before its stream
};

std::string name_of_case(const ::testing::TestParamInfo<OpsTest::ParamType>& info);

/// Runs a suite on the named devices, with both types of weights.
#define OCTAVO_TEST_ON(Suite, ...)                                                         \
  INSTANTIATE_TEST_SUITE_P(Ops, Suite,                                                     \
                           ::testing::Combine(::testing::Values(__VA_ARGS__),              \
                                              ::testing::Values(DType::bf16, DType::f16)), \
                           name_of_case)

}  // namespace octavo::ops::testing
