#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "device/host_frames.h"
#include "engine/answers.h"
#include "engine/scheduler.h"
#include "engine/seats.h"
#include "engine/stand_in.h"
#include "engine/step_inputs.h"

namespace octavo::engine {

/// Drives a scheduler, two steps in flight, against a stand-in for the model.
class Simulator {
 public:
  static constexpr int vocab_size = 50;
  /// The row of this token fails, as if its logits were NaN. It is never drawn.
  static constexpr std::int32_t poison = vocab_size;

  /// `config.num_pages` must be set, and counts frames.
  Simulator(const EngineConfig& config, model::CacheGroups groups, int spare = PoolSize{}.spare,
            int host_frames = 0);
  /// With one full group.
  explicit Simulator(const EngineConfig& config) : Simulator(config, {config.page_size, {{}}}) {}

  /// It forbids a third of the tokens, by all those before. Its masks are ready in time unless
  /// `delay_masks` says otherwise.
  static std::shared_ptr<const Grammar> grammar();

  void add(const Submission& submission);
  void abort(RequestId id);
  /// From now on, a draw is its position modulo `period`, unless the row's digest says
  /// otherwise, as it does once in `run` times. So lookups find drafts. Call it before any `add`.
  void repeat_tokens(int period, int run) { habit_ = {period, run}; }
  /// From now on, the scheduler is told that each step took this many seconds.
  void time_steps(std::function<double(const Step&)> seconds) { seconds_ = std::move(seconds); }
  /// From now on, a mask that is not ready stays so for as long as `is_late` says yes.
  void delay_masks(std::function<bool()> is_late) { is_late_ = std::move(is_late); }
  /// From now on, a batch of transfers is put off for as long as `is_late` says yes.
  void delay_transfers(std::function<bool()> is_late) { is_transfer_late_ = std::move(is_late); }
  /// Schedules and runs a step, commits the one before, and checks the scheduler's accounts.
  const Step& step();
  /// Steps until nothing is left to do, and checks that all memory has come back.
  void finish();

  Stats stats() const { return scheduler_.stats(); }
  std::int64_t redraws() const { return redraws_; }
  Request::State state(RequestId id) const { return requests_.at(id)->state; }
  const Answer& answer(RequestId id) { return answers_[id]; }
  /// What the request gives when it runs alone, in one piece.
  Answer expected(RequestId id) const;

 private:
  struct Habit {
    int period = 1;
    int run = 1;
  };

  std::int32_t draw(std::uint64_t seen, const ops::SampleRule& rule) const;
  /// Returns what the output head would get: one for each row of logits.
  std::vector<std::uint64_t> run_layers(const Step& step);
  /// Queues the next batch, and makes those whose time has come.
  void transfer();
  void commit();
  void settle_masks(Step& step, const std::vector<std::uint64_t>& rows);
  void sample(const std::vector<std::uint64_t>& rows);
  void check_accounts(const Step& step) const;
  void check_host_accounts() const;
  void check_saved_states(const CacheStore& store) const;

  EngineConfig config_;
  model::CacheGroups groups_;
  Capacity capacity_;
  RequestLimits limits_;
  Scheduler scheduler_;
  std::unique_ptr<ops::Ops> ops_ = ops::make_cpu_ops(DType::bf16);
  Seats seats_;
  StepInputs inputs_;
  StandIn layers_;
  device::HostFrames host_;
  std::deque<std::vector<device::Transfer>> batches_;  ///< queued, and not yet made
  std::vector<std::uint64_t> saved_rows_;
  std::int64_t redraws_ = 0;
  Step in_flight_;
  // Of `in_flight_`.
  std::vector<ops::Sample> samples_;
  std::vector<ops::Seat> seats_after_;
  Habit habit_;
  std::map<RequestId, Submission> submissions_;
  std::map<RequestId, std::shared_ptr<Request>> requests_;
  Answers answers_;
  std::function<double(const Step&)> seconds_;
  std::function<bool()> is_late_ = [] { return false; };
  std::function<bool()> is_transfer_late_ = [] { return false; };
};

}  // namespace octavo::engine
