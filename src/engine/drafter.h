#pragma once

#include "engine/sampler.h"
#include "engine/seats.h"
#include "engine/stage.h"
#include "engine/step.h"

namespace octavo::engine {

/// One rank's share of a model that proposes drafts: a smaller model, or a draft head. It runs
/// after a step's sampler. Its keys and values lie in the model's pages, as more layers, so it must
/// see every token that the model does. All ranks make the same calls.
class Drafter {
 public:
  /// What it works with, all of which outlives it.
  struct Parts {
    const EngineConfig& config;
    const model::Rank& rank;
    const Seats& seats;
    const ops::StepHeader* header;
    const model::Decoder& target;
    model::Decoder& decoder;
    model::Cache& cache;
    const Sampler* sampler;  ///< null on every rank but the first
  };

  explicit Drafter(const Parts& parts);
  Drafter(const Drafter&) = delete;

  void capture(const model::KeepGoing& keep_going);
  /// Takes all that it needs from the step.
  void prepare(const Step& step);
  /// Queues the prepared step's drafting. Returns false if `keep_going` cut it short.
  bool launch(const model::KeepGoing& keep_going);

 private:
  /// Runs the step's own batch, to fill the cache.
  bool queue_follow(int tokens, const model::KeepGoing& keep_going);
  /// Adds a draft for each proposer.
  bool queue_pass(int proposers, bool is_first, const model::KeepGoing& keep_going);

  Parts parts_;
  bool is_head_;
  Stage follow_;
  Stage first_pass_;
  Stage later_pass_;
  // Of the prepared step, and padded.
  int tokens_ = 0;  ///< to follow
  int proposers_ = 0;
  int passes_ = 0;
};

}  // namespace octavo::engine
