#include "engine/loop.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "engine/memory_budget.h"

namespace octavo::engine {
namespace {

using Clock = std::chrono::steady_clock;

/// The time that a mask is sure of, however soon the layers are done.
constexpr std::chrono::milliseconds mask_patience(2);
constexpr std::chrono::microseconds poll_interval(50);

/// Where there are many cores, two are left for the engine's thread and its caller's.
int mask_threads() {
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) - 2, 2, 16);
}

bool lacks_mask(const Chunk& chunk) {
  return chunk.is_constrained() && !chunk.request->constraint->is_ready();
}

}  // namespace

Loop::Loop(const EngineConfig& config, Ranks& ranks, Mailbox& mailbox)
    : launch_blocks_(!config.device.is_cuda()),
      has_host_tier_(ranks.info().num_host_pages > 0),
      ranks_(ranks),
      mailbox_(mailbox),
      scheduler_(config, ranks.info().groups,
                 pool_size(config, ranks.info().num_pages, ranks.info().cache_bytes,
                           ranks.info().groups.state_parts),
                 ranks.info().num_host_pages),
      quick_workers_(mask_threads()),
      slow_workers_(mask_threads() / 2) {
  publish();
}

void Loop::run() {
  while (!mailbox_.is_closed()) {
    if (scheduler_.idle() && in_flight_.empty()) {
      queue_transfers();
      mailbox_.wait_for_mail();
    }
    read_mail();
    advance();
  }
}

void Loop::advance() {
  if (in_flight_.empty()) in_flight_since_ = Clock::now();
  if (has_host_tier_) scheduler_.note_transfers(ranks_.count_finished_transfers());
  Step next = scheduler_.schedule();
  queue_transfers();
  if (next.empty()) {
    const bool all_wait = in_flight_.empty() && !scheduler_.idle();  // for masks or transfers
    if (all_wait) std::this_thread::sleep_for(poll_interval);
    commit();
    return;
  }
  ranks_.prepare(next);
  // The CPU has finished the step in flight, whose tokens should not wait for the next to run.
  if (launch_blocks_) commit();
  const auto keep_going = [&] {
    read_mail();
    return !mailbox_.is_closed() && next.is_wanted();
  };
  const bool launched = next.is_constrained()
                            ? ranks_.launch(keep_going, [&] { supply_masks(next); })
                            : ranks_.launch(keep_going);
  commit();
  if (launched) in_flight_ = std::move(next);
}

void Loop::queue_transfers() {
  if (const auto batch = scheduler_.take_transfers(); !batch.empty()) ranks_.transfer(batch);
}

void Loop::commit() {
  if (const Step step = std::exchange(in_flight_, {}); !step.empty()) {
    scheduler_.commit(step, ranks_.collect());
    const auto began = std::exchange(in_flight_since_, Clock::now());
    scheduler_.observe(step, std::chrono::duration<double>(in_flight_since_ - began).count());
    post_masks(step);
  }
  publish();
}

void Loop::post_masks(const Step& step) {
  MaskWorkers::Constraints quick;
  MaskWorkers::Constraints slow;
  for (const Chunk& chunk : step.chunks) {
    if (!chunk.is_constrained()) continue;
    const auto& constraint = chunk.request->constraint;
    (constraint->is_slow() ? slow : quick).push_back(constraint);
  }
  quick_workers_.post(quick);
  slow_workers_.post(slow);
  masks_posted_ = Clock::now();
}

void Loop::supply_masks(Step& next) {
  commit();  // the masks depend on the tokens of the step in flight
  while (std::ranges::any_of(next.chunks, lacks_mask) &&
         (Clock::now() < masks_posted_ + mask_patience || ranks_.is_running_layers())) {
    std::this_thread::sleep_for(poll_interval);
  }
  scheduler_.settle_masks(next);
  ranks_.settle_draws(next);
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
