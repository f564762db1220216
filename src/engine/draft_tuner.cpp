#include "engine/draft_tuner.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/integer.h"

namespace octavo::engine {
namespace {

// The weight that earlier steps keep in a request's acceptance, and in that of all.
constexpr double own_memory = 0.9;
constexpr double overall_memory = 0.99;
/// A request's acceptance starts from that of all, which counts as so many trials of its own.
constexpr double prior_trials = 4;
/// A draft that is less likely to be accepted is never tried.
constexpr double least_gain = 0.05;
/// The drafts that are chosen are those whose estimates are highest, and so tend to be too high.
/// This share of a gain is counted on.
constexpr double trusted_share = 0.9;
/// Steps of one size show no price for a token. It is taken to be at least that of a step whose
/// time would double with so many more.
constexpr double most_free_tokens = 256;
/// The share of a latency target to plan for.
constexpr double target_fill = 0.9;
/// Two steps in so many try another number of drafts, which keeps the estimates alive. It takes
/// two, since a model proposes in one step what the next verifies.
constexpr int probe_period = 32;
/// Such a step has one draft more, or fewer, for so many decodes.
constexpr int decodes_per_probe = 4;

}  // namespace

DraftTuner::DraftTuner(const EngineConfig& config)
    : max_drafts_(config.speculation.max_drafts),
      is_fixed_(config.speculation.is_fixed),
      has_model_(config.speculation.drafter.has_value()) {
  if (config.target_itl_ms) target_ = target_fill * *config.target_itl_ms / 1e3;
}

DraftTuner::Choice DraftTuner::choose(std::span<const std::shared_ptr<Request>> decodes,
                                      int spare_tokens, bool has_prompts) {
  ++steps_;
  Work plain;
  for (const auto& request : decodes) plain.add(request->scheduled, request->scheduled + 1);
  // Before the first step is timed, only ratios count, and any target is out of reach.
  constexpr double unknown_seconds = 1e6;
  const double predicted = model_.seconds(plain);
  const double seconds = predicted > 0 ? predicted : unknown_seconds;
  const int sharers = has_prompts ? 2 : 1;
  const double most_seconds =
      target_ ? seconds + (*target_ - seconds) / sharers : std::numeric_limits<double>::infinity();

  std::vector<Candidate> candidates = list_candidates(decodes, seconds);
  candidates.resize(std::min<std::size_t>(candidates.size(), spare_tokens / sharers));
  candidates.resize(
      count_worthwhile(candidates, static_cast<int>(decodes.size()), seconds, most_seconds));

  Choice choice{.drafts = std::vector<int>(decodes.size())};
  for (const Candidate& candidate : candidates) {
    choice.proposals = std::max(choice.proposals, ++choice.drafts[candidate.decode]);
  }
  // A proposal is judged even if it is not verified, and a lookup costs next to nothing.
  if (!has_model_) choice.proposals = max_drafts_;
  if (is_probing() && seconds + model_.added_seconds({.passes = 1}) <= most_seconds)
    choice.proposals = std::max(choice.proposals, 1);
  return choice;
}

double DraftTuner::rate_of(const Request& request) const {
  if (is_fixed_) return 0.5;  // any rate below 1 gives all their first drafts first
  const double prior = (overall_.hits + 1) / (overall_.trials + 2);
  return (request.acceptance.hits + prior_trials * prior) /
         (request.acceptance.trials + prior_trials);
}

std::vector<DraftTuner::Candidate> DraftTuner::list_candidates(
    std::span<const std::shared_ptr<Request>> decodes, double plain_seconds) const {
  const double least_seconds = plain_seconds / (std::ssize(decodes) + most_free_tokens);
  std::vector<Candidate> candidates;
  for (int decode = 0; decode < std::ssize(decodes); ++decode) {
    const Work token{.tokens = 1, .keys = 1, .pairs = 1.0 * decodes[decode]->length()};
    const double seconds = std::max(model_.added_seconds(token), least_seconds);
    const double rate = rate_of(*decodes[decode]);
    double gain = rate;
    for (int depth = 1; depth <= max_drafts_ && (is_fixed_ || gain >= least_gain); ++depth) {
      candidates.push_back({decode, depth, gain, seconds});
      gain *= rate;
    }
  }
  std::ranges::stable_sort(candidates, std::greater{},
                           [](const Candidate& each) { return each.gain / each.seconds; });
  return candidates;
}

int DraftTuner::count_worthwhile(std::span<const Candidate> candidates, int decodes,
                                 double plain_seconds, double most_seconds) const {
  const double pass_seconds = has_model_ ? model_.added_seconds({.passes = 1}) : 0;
  double tokens = decodes;
  double seconds = plain_seconds;
  double best_speed = tokens / seconds;
  int best = 0;
  int timely = 0;
  int passes = 0;
  for (const Candidate& candidate : candidates) {
    tokens += trusted_share * candidate.gain;
    seconds += candidate.seconds + (candidate.depth > passes ? pass_seconds : 0);
    passes = std::max(passes, candidate.depth);
    if (seconds > most_seconds) break;
    ++timely;
    if (is_fixed_ || tokens / seconds > best_speed) {
      best_speed = tokens / seconds;
      best = timely;
    }
  }
  if (!is_probing()) return best;
  const int change = ceil_div(decodes, decodes_per_probe);
  return best < timely ? std::min(best + change, timely) : std::max(best - change, 0);
}

bool DraftTuner::is_probing() const {
  return !is_fixed_ && steps_ % probe_period >= probe_period - 2;
}

void DraftTuner::note(Request& request, int hits, int trials) {
  if (trials == 0) return;
  request.acceptance.note(hits, trials, own_memory);
  overall_.note(hits, trials, overall_memory);
}

void DraftTuner::learn(const Step& step, double seconds) {
  // Where the host was held up, the step after a long one seems to take no time.
  const bool is_credible = seconds > std::exchange(last_seconds_, seconds) / 2;
  if (is_credible && step.decodes > 0 && step.prompt_tokens() == 0)
    model_.learn(Work::of(step), seconds);
}

}  // namespace octavo::engine
