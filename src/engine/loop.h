#pragma once

#include <chrono>

#include "engine/config.h"
#include "engine/mailbox.h"
#include "engine/mask_workers.h"
#include "engine/ranks.h"
#include "engine/scheduler.h"

namespace octavo::engine {

/// The engine's thread: schedule, run, commit, with two steps in flight.
class Loop {
 public:
  Loop(const EngineConfig& config, Ranks& ranks, Mailbox& mailbox);

  /// Returns once the mailbox is closed.
  void run();

 private:
  void advance();
  /// Queues the host tier's next batch, if it has one.
  void queue_transfers();
  void commit();
  /// Has the workers compute the masks that follow the step's tokens.
  void post_masks(const Step& step);
  /// Gives `next`, whose layers are queued, the masks that are ready in time.
  void supply_masks(Step& next);
  void read_mail();
  void publish();

  bool launch_blocks_;  ///< as it does on the CPU
  bool has_host_tier_;
  Ranks& ranks_;
  Mailbox& mailbox_;
  Scheduler scheduler_;
  Step in_flight_;  ///< launched and not yet committed; may be empty
  /// When that step was scheduled or the one before it ended, whichever came later.
  std::chrono::steady_clock::time_point in_flight_since_;
  MaskWorkers quick_workers_;
  MaskWorkers slow_workers_;  ///< so that no quick grammar queues behind slow ones
  std::chrono::steady_clock::time_point masks_posted_;
};

}  // namespace octavo::engine
