#include "ops/mismatches.h"

#include <algorithm>

#include "core/check.h"

namespace octavo::ops::testing {

void Mismatches::add(Place place, Values values) {
  constexpr std::size_t shown = 6;
  const std::lock_guard lock(mutex_);
  if (count_++ == 0) least_ = most_ = place;
  nans_ += std::isnan(values.found);
  least_ = {std::min(least_.first, place.first), std::min(least_.second, place.second)};
  most_ = {std::max(most_.first, place.first), std::max(most_.second, place.second)};
  if (first_.size() == shown && place > first_.rbegin()->first) return;
  first_.emplace(place, values);
  if (first_.size() > shown) first_.erase(std::prev(first_.end()));
}

::testing::AssertionResult Mismatches::are_none() const {
  if (count_ == 0) return ::testing::AssertionSuccess();
  std::string text =
      concat(what_, ": ", count_, " checks failed (", nans_, " on NaN), in rows ", least_.first,
             " to ", most_.first, " and columns ", least_.second, " to ", most_.second);
  for (const auto& [place, values] : first_) {
    text += concat("\n  [", place.first, ", ", place.second, "] is ", values.found, ", not ",
                   values.expected, " +- ", values.allowed);
  }
  return ::testing::AssertionFailure() << text;
}

}  // namespace octavo::ops::testing
