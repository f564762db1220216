#pragma once

// The fixture that runs one test on every back end, and the answers that results are held to.

#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <string>

#include "attention/problem.h"

namespace octavo::attention::test {

inline constexpr std::array maths = {Math::exact, Math::fast};
inline constexpr std::array cache_formats = {DType::e4m3, DType::e5m2, DType::bf16, DType::f16};

/// A way through the GPU's kernels. The other back ends just get the shapes that lead there.
struct Route {
  const char* name;
  int rows;  ///< query tokens × head group; up to 16 make a narrow tile, and up to 32 may
  bool split;

  /// `c` with one request that takes this route.
  Case shape(Case c) const;
};

inline constexpr std::array<Route, 7> routes = {{{"narrow, up to 8 rows", 6, false},
                                                 {"narrow, up to 8 rows, split", 6, true},
                                                 {"narrow, up to 16 rows", 14, false},
                                                 {"narrow, up to 16 rows, split", 14, true},
                                                 {"medium, or wide, split", 22, true},
                                                 {"wide", 150, false},
                                                 {"wide, split", 54, true}}};

/// The reference back end's answer, in float32 and from a plain layout.
Result reference_result(Case c);

/// `c` with Q = 0 and V = 1 in the channel `key % head_dim` alone. Every key that a row may see
/// weighs the same, so the row counts them, and its LSE is the logarithm of their number.
Case counting(Case c);
/// The answer to a `counting` case, in closed form.
Result counted_result(const Case& c);

/// Within 0.4% in relative L2 over the batch, and 1% over each row; ten times that for `fast`.
testing::AssertionResult is_close(const Case& c, const Result& actual, const Result& expected);
/// Each element is within `tolerance` of its own expected size, so a zero must be exact.
testing::AssertionResult is_exact(const Case& c, const Result& actual, const Result& expected,
                                  float tolerance);

bool same_bits(const std::vector<float>& a, const std::vector<float>& b);

/// The parameter names the back end: "reference", "cpu" or "cuda".
class Conformance : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  bool on_gpu() const { return driver_->device().is_cuda(); }
  const device::Driver& driver() const { return *driver_; }
  Attention make_attention(const CacheSpec& spec, Options options) const;

  /// Plans and runs `c`. A GPU does so with the host's plan and with its own, and fails the test if
  /// the results differ or the plan does not take `route`. The others run one of the two.
  Result solve(const Case& c, const Route* route = nullptr) const;

  void expect_reference(const Case& c, const Route* route = nullptr) const;
  void expect_reference_on_every_route(const Case& c) const;
  void expect_counts(const Case& c) const;

 private:
  std::shared_ptr<const device::Driver> driver_;
};

/// Declares a suite whose tests are named `Suite.Test/back_end`.
#define OCTAVO_CONFORMANCE_SUITE(Suite)                                          \
  using Suite = Conformance; /* NOLINT(bugprone-macro-parentheses) */            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("reference", "cpu", "cuda"), \
                           [](const auto& test) { return test.param; })

}  // namespace octavo::attention::test
