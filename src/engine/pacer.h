#pragma once

#include <array>

#include "engine/step.h"

namespace octavo::engine {

/// What a step's time depends on.
struct Work {
  double tokens = 0;
  double keys = 0;    ///< that attention reads
  double pairs = 0;   ///< of a query token and a key that it sees
  double passes = 0;  ///< of a drafting model

  static Work of(const Step& step);
  /// Counts in one request's tokens [begin, end).
  void add(int begin, int end);
};

/// A step's seconds as a constant plus a price for each part of its work. It fits the prices to the
/// latest few hundred steps by least squares of the relative errors, and keeps them at least 0.
class StepModel {
 public:
  double seconds(const Work& work) const;
  /// Without the constant.
  double added_seconds(const Work& work) const { return seconds(work) - prices_[0]; }
  void learn(const Work& work, double seconds);

 private:
  static constexpr int size = 5;
  using Vector = std::array<double, size>;

  static Vector terms_of(const Work& work) {
    return {1, work.tokens, work.keys, work.pairs, work.passes};
  }

  Vector prices_ = {};
  // The normal equations: `products_` × prices = `sums_`.
  std::array<Vector, size> products_ = {};
  Vector sums_ = {};
};

/// Says how much of the prompts may share a step with decodes, so that 99% of such steps end within
/// a target.
class Pacer {
 public:
  /// Prompts get this many tokens a step, however long that takes.
  static constexpr int least_prompt_tokens = 16;

  explicit Pacer(double target_seconds) : target_(target_seconds) {}

  bool affords(const Work& work) const;
  void learn(const Step& step, double seconds);
  /// Whether the step was late although it could not have been smaller.
  bool is_beyond_help(const Step& step, double seconds) const;

 private:
  double target_;
  double fill_ = 0.9;  ///< the share of the target to plan for; the rest is for the model's errors
  StepModel model_;
  Work largest_;  ///< of each part, in any step so far. The model is trusted a little past this
};

}  // namespace octavo::engine
