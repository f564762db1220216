#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/event.h"
#include "engine/request.h"

namespace octavo::engine {

/// All that the engine's thread shares with its callers. The lock is never held during a step.
class Mailbox {
 public:
  using Requests = std::vector<std::shared_ptr<Request>>;

  struct Mail {
    Requests arrivals;
    Requests aborts;
  };

  // For callers; see `Engine`. Once added, a request's state belongs to the engine's thread.
  void add(const Requests& requests);
  void abort(std::span<const RequestId> ids);
  std::vector<Event> poll(std::chrono::duration<double> timeout);
  Stats stats() const;

  /// From now on, callers get an `Error` with the first `reason` given.
  void close(const std::string& reason);

  // For the engine's thread. The first two take no lock.
  bool is_closed() const { return is_closed_; }
  bool has_mail() const { return has_mail_; }
  /// Returns once there is mail or the mailbox is closed.
  void wait_for_mail();
  /// Must be followed by `publish`.
  Mail take_mail();
  void publish(std::vector<Event> events, const Stats& stats);

 private:
  mutable std::mutex mutex_;
  std::condition_variable mail_came_;
  std::condition_variable events_came_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> has_mail_ = false;
  std::string close_reason_;
  Mail mail_;
  /// From `add` until `poll` has handed out the last event.
  std::unordered_map<RequestId, std::shared_ptr<Request>> live_;
  std::vector<Event> events_;
  Stats stats_;
};

}  // namespace octavo::engine
