#include "engine/mailbox.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/check.h"

namespace octavo::engine {

void Mailbox::add(const Requests& requests) {
  const std::scoped_lock lock(mutex_);
  require<Error>(!is_closed_, close_reason_);
  for (std::size_t i = 0; i < requests.size(); ++i) {
    if (live_.try_emplace(requests[i]->id, requests[i]).second) continue;
    for (const auto& added : std::span(requests).first(i)) live_.erase(added->id);
    fail("engine.add: request id ", requests[i]->id, " is in use; give each request its own");
  }
  mail_.arrivals.insert(mail_.arrivals.end(), requests.begin(), requests.end());
  has_mail_ = true;
  mail_came_.notify_one();
}

void Mailbox::abort(std::span<const RequestId> ids) {
  const std::scoped_lock lock(mutex_);
  for (const RequestId id : ids) {
    if (const auto found = live_.find(id); found != live_.end()) {
      mail_.aborts.push_back(found->second);
    }
  }
  has_mail_ = true;
  mail_came_.notify_one();
}

std::vector<Event> Mailbox::poll(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  events_came_.wait_for(lock, timeout, [&] { return !events_.empty() || is_closed_; });
  require<Error>(!events_.empty() || !is_closed_, close_reason_);
  for (const Event& event : events_) {
    if (event.finish_reason) live_.erase(event.id);
  }
  return std::exchange(events_, {});
}

Stats Mailbox::stats() const {
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.waiting += static_cast<int>(mail_.arrivals.size());
  return stats;
}

void Mailbox::close(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!is_closed_.exchange(true)) close_reason_ = reason;
  live_.clear();
  mail_ = {};
  mail_came_.notify_one();
  events_came_.notify_all();
}

void Mailbox::wait_for_mail() {
  std::unique_lock lock(mutex_);
  mail_came_.wait(lock, [&] { return has_mail_ || is_closed_; });
}

Mailbox::Mail Mailbox::take_mail() {
  const std::scoped_lock lock(mutex_);
  has_mail_ = false;
  stats_.waiting += static_cast<int>(mail_.arrivals.size());
  return std::exchange(mail_, {});
}

void Mailbox::publish(std::vector<Event> events, const Stats& stats) {
  const std::scoped_lock lock(mutex_);
  stats_ = stats;
  if (events.empty()) return;
  if (events_.empty()) {
    events_ = std::move(events);
  } else {
    std::ranges::move(events, std::back_inserter(events_));
  }
  events_came_.notify_all();
}

}  // namespace octavo::engine
