#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "engine/answers.h"
#include "engine/scheduler.h"
#include "engine/step_inputs.h"

namespace octavo::engine {

/// Drives a scheduler, two steps in flight, against a stand-in for the model.
///
/// A slot holds a digest of all tokens up to its own, and a row's sample is a digest of all slots
/// that it sees. So one wrong page, position, placeholder or row changes the answer.
class Simulator {
 public:
  static constexpr int vocab_size = 50;
  /// The row of this token fails, as if its logits were NaN. It is never drawn.
  static constexpr std::int32_t poison = vocab_size;

  /// `config.num_pages` must be set.
  explicit Simulator(const EngineConfig& config, int spare_pages = PoolSize{}.spare);

  void add(const Submission& submission);
  void abort(RequestId id);
  /// From now on, the scheduler is told that each step took this many seconds.
  void time_steps(std::function<double(const Step&)> seconds) { seconds_ = std::move(seconds); }
  /// Schedules and runs a step, commits the one before, and checks the scheduler's accounts.
  const Step& step();
  /// Steps until nothing is left to do.
  void finish();

  Stats stats() const { return scheduler_.stats(); }
  const Answer& answer(RequestId id) { return answers_[id]; }
  /// What the request gives when it runs alone, in one piece.
  Answer expected(RequestId id) const;

 private:
  std::vector<ops::Sample> run(const Step& step);
  void check_accounts(const Step& step) const;

  EngineConfig config_;
  RequestLimits limits_;
  Scheduler scheduler_;
  StepInputs inputs_;
  std::vector<std::uint64_t> slots_;
  Step in_flight_;
  std::vector<ops::Sample> samples_;  ///< of `in_flight_`
  std::map<RequestId, Submission> submissions_;
  std::map<RequestId, std::shared_ptr<Request>> requests_;
  Answers answers_;
  std::function<double(const Step&)> seconds_;
};

}  // namespace octavo::engine
