#include "engine/ranks.h"

#include <algorithm>
#include <exception>
#include <limits>

#include "core/check.h"
#include "device/cpu/threads.h"

namespace octavo::engine {
namespace {

std::unique_ptr<device::Group> make_group(const EngineConfig& config) {
  const int size = config.tensor_parallel_size;
  if (config.make_group) return config.make_group();
  if (size == 1 || !config.device.is_cuda()) return device::make_cpu_group(size);
  return config.ranks_share_gpu ? device::make_one_gpu_group(config.device.index, size)
                                : device::make_nccl_group(size, config.batch_invariant && size > 2);
}

}  // namespace

Ranks::Ranks(const model::ModelSpec& model, const EngineConfig& config,
             const model::Checkpoint* checkpoint, const model::KeepGoing& keep_going)
    : group_(make_group(config)), runners_(group_->size()) {
  try {
    for (int rank = 1; rank < group_->size(); ++rank) {
      followers_.emplace_back(&Ranks::follow, this, rank, model, config, checkpoint);
    }
    load(0, model, config, checkpoint, keep_going);
    for (const auto& runner : runners_) saturations_.push_back(runner->cache().saturation());
  } catch (...) {
    dismiss();
    throw;
  }
}

void Ranks::load(int rank, const model::ModelSpec& model, EngineConfig config,
                 const model::Checkpoint* checkpoint, const model::KeepGoing& keep_going) {
  if (config.ranks_per_device() < group_->size()) config.device = Device::cuda(rank);
  if (group_->size() > 1) device::share_threads(group_->size());
  runners_[rank].emplace(model, config, group_->member(rank), checkpoint, [&] {
    group_->throw_if_failed();
    return keep_going();
  });
  group_->member(rank).meet();
}

void Ranks::follow(int rank, const model::ModelSpec& model, const EngineConfig& config,
                   const model::Checkpoint* checkpoint) {
  const auto always = [] { return true; };  // the leader decides, and the runners agree with it
  bool is_loaded = false;
  try {
    load(rank, model, config, checkpoint, always);
    is_loaded = true;
    for (;;) {
      prepare_on(rank);
      runners_[rank]->launch(always);
    }
  } catch (const std::exception& error) {
    group_->fail(is_loaded
                     ? std::make_exception_ptr(Error(concat("rank ", rank, ": ", error.what())))
                     : std::current_exception());
  }
}

void Ranks::dismiss() {
  group_->fail(std::make_exception_ptr(Error("engine: the ranks have been dismissed")));
  for (std::thread& follower : followers_) follower.join();
}

Info Ranks::info() const {
  Info total = runners_.front()->info();
  for (const auto& runner : std::span(runners_).subspan(1)) {
    const Info info = runner->info();
    total.cache_bytes += info.cache_bytes;
    total.weight_bytes += info.weight_bytes;
    total.activation_bytes += info.activation_bytes;
    total.host_bytes += info.host_bytes;
  }
  return total;
}

void Ranks::prepare(const Step& step) {
  step_ = &step;
  prepare_on(0);
}

void Ranks::prepare_on(int rank) {
  group_->meet();  // the step is posted
  try {
    runners_[rank]->prepare(*step_);
  } catch (...) {
    group_->meet_regardless();
    throw;
  }
  group_->meet_regardless();  // nobody reads it any more, so it may change, or be destroyed
}

bool Ranks::launch(const model::KeepGoing& keep_going,
                   const std::function<void()>& before_sampling) {
  return runners_.front()->launch(keep_going, before_sampling);
}

StepResults Ranks::collect() {
  const StepResults results = runners_.front()->collect();
  group_->throw_if_failed();
  return results;
}

void Ranks::transfer(std::span<const device::Transfer> batch) {
  // The followers had queued all their layers by the time that `launch` returned.
  for (auto& runner : runners_) runner->transfer(batch);
}

std::int64_t Ranks::count_finished_transfers() {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (auto& runner : runners_) least = std::min(least, runner->count_finished_transfers());
  return least;
}

}  // namespace octavo::engine
