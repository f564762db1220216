#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace octavo::ops::testing {

/// Gathers the wrong elements of a table, from any thread, and says where they lie.
class Mismatches {
 public:
  /// `what` names the table.
  explicit Mismatches(std::string what) : what_(std::move(what)) {}

  void check(std::int64_t row, std::int64_t column, double found, double expected, double allowed) {
    if (!(std::abs(found - expected) <= allowed)) add({row, column}, {found, expected, allowed});
  }
  void check_finite(std::int64_t row, const float* values, std::int64_t width) {
    for (std::int64_t column = 0; column < width; ++column) {
      check(row, column, values[column], 0, 1e30);
    }
  }

  ::testing::AssertionResult are_none() const;

 private:
  using Place = std::pair<std::int64_t, std::int64_t>;  ///< row and column

  struct Values {
    double found;
    double expected;
    double allowed;
  };

  void add(Place place, Values values);

  std::string what_;
  std::mutex mutex_;
  std::int64_t count_ = 0;
  std::int64_t nans_ = 0;
  Place least_;
  Place most_;
  std::map<Place, Values> first_;
};

}  // namespace octavo::ops::testing
