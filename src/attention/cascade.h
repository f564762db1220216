#pragma once

// Finds the keys that neighbouring requests have in common, where reading them once pays.
//
// Such requests form a *run*, whose query tokens attend to those keys as if they were one request.
// Runs nest: each pass looks inside the stretches of the last one for requests that go on sharing.
// A row then has a result for each level of runs and one for its own keys, and the kernel joins
// them.

#include <algorithm>
#include <climits>
#include <cstddef>

#include "attention/batch_view.h"
#include "attention/planner_model.h"

namespace octavo::attention {

/// Query tokens that attend to the same pages.
struct Readers {
  int request = 0;  ///< one that has those pages
  int first_token = 0;
  int tokens = 0;
  int first_position = 0;  ///< where the first token stands among the keys
  KeyRange keys = {};
  Level level = {};
};

/// What the passes know of a request, and of its *seam* with the one before it.
struct Member {
  static constexpr int none = -1;

  int common = 0;        ///< keys, across the seam
  int floor = 0;         ///< the keys that all of its stretch had in common, in the last pass
  int shared = 0;        ///< the keys that runs read for it
  int levels = 0;        ///< of those runs
  int first = 0;         ///< the request that starts its stretch, in this pass
  int narrowest = none;  ///< if it starts a stretch: the seam in it with the fewest common keys
  Readers run = {};      ///< of the stretch whose narrowest seam is this one, if that paid
};

/// `Threads` is as in planner.h.
template <class Threads>
class Cascade {
 public:
  /// `members` has room for the batch's requests.
  OCTAVO_HOST_DEVICE Cascade(const Threads& threads, const PlannerModel& model,
                             const BatchView& batch, Member* members)
      : threads_(threads), model_(model), batch_(batch), members_(members) {}

  /// Returns whether there are any.
  OCTAVO_HOST_DEVICE bool find_runs() const {
    threads_.for_each(batch_.requests, [&](int request) {
      members_[request] = {.common = batch_.common_keys(request, model_.cascade_tokens)};
    });
    int pass = 0;
    while (pass < most_passes && list_stretches()) {
      threads_.for_each(batch_.requests, [&](int request) { descend(members_[request]); });
      ++pass;
    }
    const auto is_in_run = [&](int request) { return members_[request].levels > 0 ? 1 : 0; };
    return pass > 0 && threads_.sum(batch_.requests, is_in_run) > 0;
  }

 private:
  static constexpr int most_passes = 2 * Level::most;  ///< those that do not pay take no level
  static constexpr int least_keys = 256;

  /// Neighbours that go on sharing, as a segmented sum: a request that starts one forgets the rest.
  struct Stretch {
    int first = Member::none;
    int narrowest = Member::none;
    int common = INT_MAX;  ///< across that seam
    Tiles apart = {};      ///< the tiles that its requests have by themselves
    int seams = 0;         ///< in this stretch and all before it

    OCTAVO_HOST_DEVICE Stretch operator+(Stretch later) const {
      later.seams += seams;
      if (later.first != Member::none) return later;
      const Stretch& least = later.common < common ? later : *this;
      return {first, least.narrowest, least.common, apart + later.apart, later.seams};
    }
  };

  OCTAVO_HOST_DEVICE bool goes_on_sharing(int request) const {
    if (request == batch_.requests) return false;
    const Member& member = members_[request];
    return member.levels < Level::most &&
           member.common - member.floor >= (batch_.must_share ? 1 : least_keys);
  }

  /// Returns whether any has more than one request.
  OCTAVO_HOST_DEVICE bool list_stretches() const {
    const auto stretch_of = [&](int request) {
      const bool goes_on = goes_on_sharing(request);
      if (!goes_on && !goes_on_sharing(request + 1)) return Stretch{.first = request};
      const Tiles own = model_.tiles_of(batch_.tokens_of(request));
      if (!goes_on) return Stretch{.first = request, .apart = own};
      return Stretch{Member::none, request, members_[request].common, own, 1};
    };
    const auto note = [&](int request, const Stretch& before, const Stretch& own) {
      const Stretch stretch = before + own;
      members_[request].first = stretch.first;
      if (goes_on_sharing(request + 1)) return;
      members_[stretch.first].narrowest = stretch.narrowest;
      if (request > stretch.first) judge(stretch, request + 1);
    };
    return threads_.scan(batch_.requests, stretch_of, note).seams > 0;
  }

  /// Makes a run of the requests from the stretch's first to `end`, if that pays.
  OCTAVO_HOST_DEVICE void judge(const Stretch& stretch, int end) const {
    const Member& first = members_[stretch.first];
    const int first_token = batch_.query_offsets[stretch.first];
    const int tokens = batch_.query_offsets[end] - first_token;
    const KeyRange keys = {first.shared, stretch.common};
    const float weight =
        static_cast<float>(tokens) / static_cast<float>(batch_.query_offsets[batch_.requests]);
    const bool pays = model_.time_together(tokens, stretch.apart, keys.size(), weight) <
                      model_.time_of(stretch.apart, keys.size());
    if (!pays && !batch_.must_share) return;
    members_[stretch.narrowest].run = {.request = stretch.first,
                                       .first_token = first_token,
                                       .tokens = tokens,
                                       .first_position = keys.end,
                                       .keys = keys,
                                       .level = Level::of_run(first.levels)};
  }

  OCTAVO_HOST_DEVICE void descend(Member& member) const {
    const int narrowest = members_[member.first].narrowest;
    if (narrowest == Member::none) return;
    member.floor = members_[narrowest].common;
    if (members_[narrowest].run.tokens == 0) return;
    member.shared = member.floor;
    ++member.levels;
  }

  const Threads& threads_;
  const PlannerModel& model_;
  const BatchView& batch_;
  Member* members_;
};

}  // namespace octavo::attention
