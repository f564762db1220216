#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "device/group.h"
#include "engine/runner.h"

namespace octavo::engine {

/// A runner for each shard of a model, driven as one. Rank 0 leads, on the caller's thread: it
/// alone embeds and samples. Each other rank follows through the layers on a thread of its own.
///
/// The methods are `Runner`'s. After a failure on any rank, they throw it.
class Ranks {
 public:
  Ranks(const model::ModelSpec& model, const EngineConfig& config,
        const model::Checkpoint* checkpoint, const model::KeepGoing& keep_going);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() { dismiss(); }

  /// Bytes are summed over the ranks.
  Info info() const;
  const model::Decoder& decoder() const { return runners_.front()->decoder(); }
  /// Together they count each KV head once.
  const std::vector<model::Counters>& saturations() const { return saturations_; }

  void prepare(const Step& step);
  bool launch(const model::KeepGoing& keep_going,
              const std::function<void()>& before_sampling = {});
  bool is_running_layers() const { return runners_.front()->is_running_layers(); }
  void settle_draws(const Step& step) { runners_.front()->settle_draws(step); }
  StepResults collect();
  void transfer(std::span<const device::Transfer> batch);
  /// The batches that every rank has finished.
  std::int64_t count_finished_transfers();

 private:
  /// Returns once every rank has loaded.
  void load(int rank, const model::ModelSpec& model, EngineConfig config,
            const model::Checkpoint* checkpoint, const model::KeepGoing& keep_going);
  /// The whole life of a follower's thread, which ends with the group.
  void follow(int rank, const model::ModelSpec& model, const EngineConfig& config,
              const model::Checkpoint* checkpoint);
  void prepare_on(int rank);
  void dismiss();

  std::unique_ptr<device::Group> group_;
  std::vector<std::optional<Runner>> runners_;
  std::vector<std::thread> followers_;
  std::vector<model::Counters> saturations_;
  const Step* step_ = nullptr;  ///< during `prepare`
};

}  // namespace octavo::engine
