#include "engine/queue.h"

#include <algorithm>
#include <span>
#include <utility>

namespace octavo::engine {
namespace {

using State = Request::State;

/// Following costs a step or two. The shortest step takes about as long as this part of a full one.
constexpr int short_steps_per_budget = 32;

template <class List>
void insert_in_order(List& list, std::shared_ptr<Request> request) {
  const auto order = [](const auto& each) { return each->order(); };
  const auto place = std::ranges::upper_bound(list, request->order(), {}, order);
  list.insert(place, std::move(request));
}

template <class List>
void erase_from(List& list, const Request& request) {
  list.erase(std::ranges::find(list, &request, &std::shared_ptr<Request>::get));
}

/// How many tokens the two have in common, or 0 if that is less than `least`.
int common_prefix(std::span<const std::int32_t> a, std::span<const std::int32_t> b, int least) {
  if (least > std::min(std::ssize(a), std::ssize(b)) || a[least - 1] != b[least - 1]) return 0;
  const auto length = static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
  return length < least ? 0 : length;
}

}  // namespace

Queue::Queue(const EngineConfig& config, Pager& pager)
    : pager_(pager),
      max_running_(config.max_running()),
      page_size_(config.page_size),
      grace_steps_(config.grace_steps),
      least_saving_(std::max(config.token_budget() / short_steps_per_budget, 1)) {}

void Queue::add(std::shared_ptr<Request> request) {
  review_.note_change();
  request->number = arrivals_++;
  insert_in_order(waiting_, std::move(request));
}

void Queue::remove(const Request& request) {
  review_.note_change();
  request.state == State::waiting ? erase_from(waiting_, request) : erase_from(running_, request);
}

Request& Queue::demote_last() {
  review_.note_change();
  Request& request = *running_.back();
  request.state = State::waiting;
  request.wait.preempted_in = round_;
  insert_in_order(waiting_, std::move(running_.back()));
  running_.pop_back();
  return request;
}

int Queue::free_seats(const Kept& kept) const {
  return max_running_ - static_cast<int>(running_.size()) - kept.seats;
}

bool Queue::keep_for(Request& request, Kept& kept) {
  Wait& wait = request.wait;
  const auto leader = wait.leader.lock();
  if (!leader || !leader->is_running() || leader->cache.computed >= wait.shared) {
    if (std::exchange(wait.shared, 0) > 0) review_.note_change();
    wait.leader.reset();
    return false;
  }
  ++kept.seats;
  kept.frames += static_cast<int>(pager_.capacity().frames_for(request.length() - wait.shared));
  return true;
}

bool Queue::choose_leader(Request& request, const Hit& hit) const {
  const int usable = request.first_needed() / page_size_ * page_size_;
  const int skipped = hit.pages() * page_size_;
  if (skipped == usable || !pager_.shares(request)) return false;
  const auto own = std::span(request.tokens).first(usable);
  int least = std::min(skipped + least_saving_, usable);
  std::shared_ptr<Request> best;
  for (const auto& other : running_) {
    if (other->cache.computed >= other->prompt_length) continue;
    if (other->priority > request.priority || other->cache_salt != request.cache_salt) continue;
    const auto prompt = std::span(other->tokens).first(other->prompt_length);
    const int shared = common_prefix(own, prompt, least) / page_size_ * page_size_;
    if (shared < least || !pager_.can_lead(*other, shared)) continue;
    best = other;
    request.wait.shared = shared;
    least = shared + 1;
  }
  if (!best) return false;
  request.wait.leader = best;
  Pager::lead(*best, request.wait.shared);
  return true;
}

std::optional<int> Queue::begin_round(std::int64_t steps) {
  ++round_;
  review_.begin_round(steps);
  // A window gives back many pages where a prompt ends.
  const auto prefilling = std::ranges::count(running_, State::prefilling, &Request::state);
  if (std::exchange(prefilling_, prefilling) != prefilling) review_.note_change();
  Kept kept;
  for (const auto& request : waiting_) {
    if (running_.empty() || running_.back()->order() < request->order()) break;
    if (keep_for(*request, kept)) continue;
    if (request->wait.due && steps >= *request->wait.due) review_.note_change();
    if (!review_.is_on()) break;
    const Hit hit = pager_.look_up(*request);
    if (choose_leader(*request, hit) && keep_for(*request, kept)) continue;

    const int staying = std::min(pager_.most_beside(*request, hit, running_, kept.frames),
                                 max_running_ - kept.seats - 1);
    if (staying < 0) break;
    if (staying == std::ssize(running_)) return 0;
    const Request& first_to_go = *running_[staying];
    if (first_to_go.order() < request->order()) break;
    const std::int64_t due = request->wait.due.value_or(steps + grace_steps_);
    request->wait.due = due;
    if (steps < due && first_to_go.priority == request->priority) break;
    return static_cast<int>(running_.size()) - staying;
  }
  return std::nullopt;
}

void Queue::admit(std::int64_t max_tokens) {
  Kept kept;
  int passed = 0;
  for (auto next = waiting_.begin();
       next != waiting_.end() && free_seats(kept) > 0 && passed < max_running_;) {
    Request& request = **next;
    // One that was just preempted may have a token in flight, and must wait to learn it.
    if (request.wait.preempted_in == round_) return;
    if (keep_for(request, kept)) {
      ++next;
      continue;
    }
    // One that passes leaves a frame to each that runs, or it would be preempted at once.
    const int spare = kept.frames + (passed > 0 ? static_cast<int>(running_.size()) : 0);
    const bool may_fit = request.wait.frames + spare <= pager_.store().pool().num_available();
    if (may_fit || (passed == 0 && review_.is_on())) {
      const Hit hit = pager_.look_up(request);
      if (choose_leader(request, hit)) continue;
      const Pager::Verdict verdict = pager_.admit(request, hit, spare, max_tokens);
      if (verdict == Pager::Verdict::too_long) return;
      if (verdict == Pager::Verdict::admitted) {
        review_.note_change();
        max_tokens -= request.remaining();
        request.state = State::prefilling;
        request.wait = {};
        insert_in_order(running_, std::move(*next));
        next = waiting_.erase(next);
        continue;
      }
    }
    if (request.wait.preempted_in || request.wait.due) return;
    ++passed;
    ++next;
  }
}

}  // namespace octavo::engine
