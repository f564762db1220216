#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/config.h"
#include "engine/event.h"
#include "engine/mailbox.h"
#include "engine/runner.h"
#include "engine/submission.h"
#include "model/weights.h"

namespace octavo::engine {

/// Generates tokens on a thread of its own. Any thread may call any method, and none waits for a
/// running step. Once the engine has failed or is closed, `add` and `poll` throw an `Error`.
class Engine {
 public:
  /// Returns once the model is loaded, with random weights if `checkpoint` is null. Meanwhile it
  /// calls `while_loading` often, on this thread; an exception from that stops the loading.
  Engine(const model::ModelSpec& model, const EngineConfig& config,
         const model::Checkpoint* checkpoint, const std::function<void()>& while_loading = {});
  ~Engine() { close(); }

  /// Queues all of them, or throws `InvalidArgument` and queues none.
  void add(std::vector<Submission> submissions);
  /// Ends each with `FinishReason::abort`, unless it ends by itself first. Ignores unknown ids.
  void abort(std::span<const RequestId> ids) { mailbox_.abort(ids); }
  /// Every event since the last call, after waiting up to `timeout` for the first.
  std::vector<Event> poll(std::chrono::duration<double> timeout) { return mailbox_.poll(timeout); }

  const Info& info() const { return info_; }
  /// How the layers' matrices are held, such as "bfloat16 and fp8".
  const std::string& weight_kinds() const { return weight_kinds_; }
  Stats stats() const { return mailbox_.stats(); }
  /// For each layer, the elements so far that were too large for its cache.
  std::vector<model::Counters::Pair> saturated() const;
  /// So far: the experts that got a token, summed over every routing of a step's tokens in a layer,
  /// and the number of those routings.
  model::Counters::Pair experts_reached() const { return experts_reached_->read().front(); }

  /// Drops every request, stops the thread at the next layer, and frees the device's memory.
  void close();

 private:
  /// The whole life of the thread. It loads the model too, so that only one thread runs each
  /// rank, and it has only one pool of OpenMP workers.
  void work(const model::ModelSpec& model, const EngineConfig& config,
            const model::Checkpoint* checkpoint, std::promise<Info> loaded);

  Mailbox mailbox_;
  Info info_;
  std::string weight_kinds_;
  std::vector<model::Counters> saturations_;
  std::optional<model::Counters> experts_reached_;
  RequestLimits limits_;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace octavo::engine
