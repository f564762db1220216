#pragma once

#include "engine/config.h"
#include "engine/mailbox.h"
#include "engine/runner.h"
#include "engine/scheduler.h"

namespace octavo::engine {

/// The engine's thread: schedule, run, commit, with two steps in flight.
class Loop {
 public:
  Loop(const EngineConfig& config, Runner& runner, Mailbox& mailbox);

  /// Returns once the mailbox is closed.
  void run();

 private:
  void advance();
  void commit();
  void read_mail();
  void publish();

  bool launch_blocks_;  ///< as it does on the CPU
  Runner& runner_;
  Mailbox& mailbox_;
  Scheduler scheduler_;
  Step in_flight_;  ///< launched and not yet committed; may be empty
};

}  // namespace octavo::engine
