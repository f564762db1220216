#include "engine/loop.h"

#include <utility>

#include "engine/memory_budget.h"

namespace octavo::engine {

Loop::Loop(const EngineConfig& config, Runner& runner, Mailbox& mailbox)
    : launch_blocks_(!config.device.is_cuda()),
      runner_(runner),
      mailbox_(mailbox),
      scheduler_(config, pool_size(config, runner.info().num_pages, runner.info().cache_bytes)) {
  publish();
}

void Loop::run() {
  while (!mailbox_.is_closed()) {
    if (scheduler_.idle() && in_flight_.empty()) mailbox_.wait_for_mail();
    read_mail();
    advance();
  }
}

void Loop::advance() {
  Step next = scheduler_.schedule();
  if (next.empty()) {
    commit();
    return;
  }
  runner_.prepare(next);
  // The CPU has finished the step in flight, whose tokens should not wait for the next to run.
  if (launch_blocks_) commit();
  const bool launched = runner_.launch([&] {
    read_mail();
    return !mailbox_.is_closed() && next.is_wanted();
  });
  commit();
  if (launched) in_flight_ = std::move(next);
}

void Loop::commit() {
  if (!in_flight_.empty()) scheduler_.commit(std::exchange(in_flight_, {}), runner_.collect());
  publish();
}

void Loop::read_mail() {
  if (!mailbox_.has_mail()) return;
  Mailbox::Mail mail = mailbox_.take_mail();
  for (auto& request : mail.arrivals) scheduler_.add(std::move(request));
  for (const auto& request : mail.aborts) scheduler_.abort(*request);
  publish();
}

void Loop::publish() { mailbox_.publish(scheduler_.take_events(), scheduler_.stats()); }

}  // namespace octavo::engine
