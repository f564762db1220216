#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/config.h"
#include "engine/draft_tuner.h"
#include "engine/event.h"
#include "engine/pacer.h"
#include "engine/pager.h"
#include "engine/queue.h"
#include "engine/step.h"

namespace octavo::engine {

/// Decides what each step computes, and turns its samples into events. It knows no model.
///
/// Steps are committed in order, and at most one may be uncommitted when `schedule` is called.
class Scheduler {
 public:
  Scheduler(const EngineConfig& config, const model::CacheGroups& groups, PoolSize size,
            int host_frames = 0);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  void add(std::shared_ptr<Request> request) { queue_.add(std::move(request)); }
  /// Ends the request wherever it is, unless it has ended already.
  void abort(Request& request);

  /// The next step. It is empty if all that could run waits for the step in flight, for masks or
  /// for transfers.
  Step schedule();
  /// Puts off the draws whose masks are late, and ends the requests whose grammars have failed.
  /// `step` must be the only one that is uncommitted. Its constrained chunks then have their masks.
  void settle_masks(Step& step);
  /// Takes the step's draws, up to each request's first wrong draft. The grammars of those that go
  /// on then need an `update`.
  void commit(const Step& step, const StepResults& results);
  /// Learns from how long a step took, if there is a latency target or speculation.
  void observe(const Step& step, double seconds);

  /// The host tier's next batch, if it is not empty. It must run after the steps that are
  /// in flight. Call this after each `schedule`.
  std::vector<device::Transfer> take_transfers() { return pager_.host().take_batch(); }
  /// So many batches have finished.
  void note_transfers(std::int64_t batches) { pager_.host().note_finished(batches); }

  bool idle() const { return queue_.running().empty() && queue_.num_waiting() == 0; }
  std::vector<Event> take_events() { return std::exchange(events_, {}); }
  Stats stats() const;
  const CacheStore& store() const { return pager_.store(); }
  const CacheStore& host_store() const { return pager_.host().store(); }

 private:
  /// Gives every running request its pages too.
  void schedule_decodes(Step& step);
  /// With their drafts.
  void add_decodes(Step& step, const Queue::Requests& decodes);
  /// In the queue's order.
  Queue::Requests running_prompts() const;
  void schedule_chunks(Step& step);
  void schedule_whole_prompts(Step& step);
  /// `tokens` include the drafts.
  void add_chunk(Step& step, const std::shared_ptr<Request>& request, int tokens, int drafts = 0,
                 int proposals = 0);
  /// For a request's first chunk, which starts at `begin`.
  void count_hit(Request& request, int begin);
  void preempt_last();
  /// Takes back its pages, states and seat.
  void release(Request& request);

  // In scheduler_commit.cpp.
  /// This step's samples for the chunk are ignored, and a later step draws from its first row. To
  /// run the token again would advance a state twice.
  void postpone_draw(Chunk& chunk);
  void take_draws(const Chunk& chunk, std::span<const ops::Sample> draws,
                  std::span<const ops::Seat> seats);
  void count_drafts(const Chunk& chunk, std::span<const ops::Sample> draws, int accepted);
  void report(Request& request, Event event);

  EngineConfig config_;
  Pager pager_;
  Queue queue_;
  std::optional<Pacer> pacer_;
  std::optional<DraftTuner> tuner_;
  std::vector<int> free_seats_;
  std::vector<Event> events_;
  Stats totals_;
};

}  // namespace octavo::engine
