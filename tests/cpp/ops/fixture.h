#pragma once

// What every ops test stands on: one device's `Ops`, and tensors that cross to and from it.

#include <gtest/gtest.h>
#include <omp.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "device/tensor.h"
#include "ops/ops.h"

namespace octavo::ops::testing {

using Shape = std::initializer_list<std::int64_t>;

/// Bell-shaped values that `dtype` holds exactly.
std::vector<float> random_values(std::int64_t count, DType dtype, std::uint64_t seed,
                                 float deviation = 1);

std::vector<float> rounded_to(DType dtype, std::vector<float> values);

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
  void SetUp() override;

  bool on_cpu() const { return std::get<0>(GetParam()) == "cpu"; }
  DType weight_dtype() const { return std::get<1>(GetParam()); }
  DType activation_dtype() const { return ops->activation_dtype(); }

  /// The cases for every device, followed on the CPU by those that only it supports.
  template <class T>
  std::vector<T> cases(std::vector<T> everywhere, const std::vector<T>& cpu_only) const {
    if (on_cpu()) everywhere.insert(everywhere.end(), cpu_only.begin(), cpu_only.end());
    return everywhere;
  }

  // Device memory lasts until the test ends.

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
  /// Full of NaN.
  TensorView blank(DType dtype, Shape shape);
  std::vector<float> read(const TensorView& dense);
  std::unique_ptr<Matrix> matrix(std::vector<float> values, std::int64_t rows,
                                 std::int64_t columns);

  /// Runs `check` with new `ops` for each way in which the device can treat FP8 weights.
  void for_each_generation(const std::function<void()>& check);

  /// Ops for `threads` CPU threads.
  std::unique_ptr<Ops> cpu_ops_with(int threads) const;

 private:
  void* upload_bytes(const void* source, std::size_t bytes);
  void download_bytes(void* target, const void* source, std::size_t bytes);

  std::shared_ptr<const device::Driver> driver_;
  std::shared_ptr<const Stream> stream_;
  std::vector<device::Allocation> memory_;

 protected:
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
