#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/config.h"
#include "engine/pacer.h"

namespace octavo::engine {

/// Gives each decode as many drafts as pay: those that make the most tokens a second, by each
/// request's acceptance so far and a cost model of the steps so far.
class DraftTuner {
 public:
  struct Choice {
    std::vector<int> drafts;  ///< for each decode, if it has as many proposed
    int proposals = 0;        ///< that each should get for its next step
  };

  explicit DraftTuner(const EngineConfig& config);

  /// The step has room for `spare_tokens` more. Drafts leave half of that to prompts, if there are
  /// any, and half of what the decodes leave of a latency target.
  Choice choose(std::span<const std::shared_ptr<Request>> decodes, int spare_tokens,
                bool has_prompts);
  /// Notes that `hits` drafts in a row were right, of `trials` that could be judged.
  void note(Request& request, int hits, int trials);
  void learn(const Step& step, double seconds);

 private:
  /// A draft that a decode might get, after those that are less deep.
  struct Candidate {
    int decode;
    int depth;       ///< from 1
    double gain;     ///< the chance that it is accepted
    double seconds;  ///< that it adds to the step
  };

  /// The chance that a request's draft is accepted, if those before it are.
  double rate_of(const Request& request) const;
  /// The most gain for their time first.
  std::vector<Candidate> list_candidates(std::span<const std::shared_ptr<Request>> decodes,
                                         double plain_seconds) const;
  /// How many of the first candidates to take.
  int count_worthwhile(std::span<const Candidate> candidates, int decodes, double plain_seconds,
                       double most_seconds) const;
  bool is_probing() const;

  int max_drafts_;
  bool is_fixed_;
  bool has_model_;
  std::optional<double> target_;
  StepModel model_;  ///< of the steps without prompts
  Acceptance overall_;
  double last_seconds_ = 0;
  std::int64_t steps_ = 0;
};

}  // namespace octavo::engine
