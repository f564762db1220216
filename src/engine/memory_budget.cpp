#include "engine/memory_budget.h"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <utility>

#include "core/check.h"
#include "core/integer.h"
#include "engine/capacity.h"

namespace octavo::engine {
namespace {

/// Left free on a GPU for what is not counted: cuBLASLt, kernels that are loaded on first use, and
/// the rounding of allocations.
constexpr std::size_t gpu_margin = std::size_t{3} << 29;
/// What the prefix cache may add to the host's resident memory, beyond the most that requests held.
constexpr std::size_t host_spare_bytes = std::size_t{256} << 20;
/// The saved states that it may add too. One turn of a conversation leaves three.
constexpr int host_spare_states = 16;
/// Pinned memory cannot be reclaimed, so the host tier takes at most this much of what is
/// available.
constexpr double max_pinned_share = 0.9;

double host_tier_bytes(const EngineConfig& config) { return config.kv_offloading_size * 0x1p30; }

std::size_t minus(std::size_t have, std::size_t spent) { return have - std::min(have, spent); }

/// Page ids have 32 bits.
std::size_t max_frames(const model::CacheGroups& groups) {
  int most = std::numeric_limits<int>::max();
  for (const model::PageGroup& group : groups.paged) {
    most = std::min(most, std::numeric_limits<int>::max() / group.pages_per_frame);
  }
  return most;
}

std::string readable(double bytes) {
  const bool is_large = bytes >= 0x1p30;
  return concat(std::fixed, std::setprecision(1), bytes / (is_large ? 0x1p30 : 0x1p20),
                is_large ? " GiB" : " MiB");
}

}  // namespace

MemoryBudget::MemoryBudget(EngineConfig config, device::MemoryInfo memory)
    : config_(std::move(config)) {
  const bool is_gpu = config_.device.is_cuda();
  if (!is_gpu) memory.free = minus(memory.free, static_cast<std::size_t>(host_tier_bytes(config_)));
  memory.free /= config_.ranks_per_device();
  memory.total /= config_.ranks_per_device();
  const auto whole = static_cast<double>(is_gpu ? memory.total : memory.free);
  usable_ = minus(memory.free, is_gpu ? gpu_margin : 0);
  allowed_ = std::min(usable_, static_cast<std::size_t>(config_.gpu_memory_utilization * whole));
}

void MemoryBudget::check_weights(std::size_t bytes) const {
  require<OutOfMemory>(bytes <= usable_, "engine: the weights need ", readable(bytes), ", but ",
                       config_.device, " has ", readable(usable_), " to give; ",
                       config_.device.is_cuda() ? "raise tensor_parallel_size, " : "",
                       "free some memory or use a smaller model");
  require<OutOfMemory>(bytes <= allowed_, "engine: the weights need ", readable(bytes),
                       ", but gpu_memory_utilization ", config_.gpu_memory_utilization, " allows ",
                       readable(allowed_), " on ", config_.device,
                       "; raise it or use a smaller model");
}

int MemoryBudget::count_frames(const std::vector<model::CacheNeed>& needs, std::size_t used) const {
  const auto lay_out = [&](const std::vector<model::CacheFormat>& formats) {
    return model::CacheLayout(needs, formats, config_.page_size, config_.max_model_len);
  };
  const model::CacheLayout layout = lay_out(config_.cache_formats);
  const std::size_t frame_bytes = layout.frame_bytes();
  const std::size_t most = max_frames(layout.groups);

  if (config_.num_pages) {
    const std::int64_t frames = frames_of_override(config_, layout.groups);
    const std::size_t room = minus(usable_, used);
    require<OutOfMemory>(
        std::cmp_less_equal(frames, std::min(room / frame_bytes, most)),
        "engine: ", *config_.num_pages, " pages need ",
        readable(static_cast<double>(frame_bytes) * frames), ", but ", config_.device, " has ",
        readable(room), " left for the cache; lower num_gpu_blocks_override",
        layout.groups.state_parts > 0 ? " or max_num_seqs, since each request also gets a state"
                                      : "");
    return static_cast<int>(frames);
  }

  // A whole number of 16-bit frames, so that FP8 gets exactly twice as many.
  const std::size_t wide_bytes =
      lay_out(std::vector<model::CacheFormat>(needs.size(), {DType::bf16})).frame_bytes();
  const std::size_t room = minus(allowed_, used) / wide_bytes * wide_bytes;
  const auto frames = static_cast<int>(std::min(room / frame_bytes, most));
  const Capacity capacity(config_, layout.groups, frames);
  const bool is_all_fp8 = std::ranges::all_of(
      config_.cache_formats, [](const auto& format) { return size_of(format.dtype) == 1; });
  require<OutOfMemory>(
      capacity.max_tokens() >= (config_.fit_model_len ? 1 : config_.max_model_len),
      "engine: one request of max_model_len (", config_.max_model_len, " tokens) needs ",
      readable(static_cast<double>(frame_bytes) * capacity.frames_for(config_.max_model_len)),
      " of cache, but ", readable(room), " (", capacity.max_tokens(), " tokens) is left on ",
      config_.device, " after weights and activations; lower max_model_len",
      config_.device.is_cuda() ? " or max_num_batched_tokens" : "",
      allowed_ < usable_ ? ", raise gpu_memory_utilization" : "",
      is_all_fp8 ? "" : ", use kv_cache_dtype fp8", " or free some memory");
  return frames;
}

std::unique_ptr<device::HostFrames> pin_host_frames(const EngineConfig& config,
                                                    const model::CacheLayout& layout,
                                                    std::shared_ptr<const device::Driver> driver,
                                                    device::Communicator& communicator) {
  const double bytes = host_tier_bytes(config);
  if (bytes == 0) return nullptr;
  const double room = max_pinned_share * static_cast<double>(device::open_cpu()->memory().free);
  require<OutOfMemory>(bytes <= room, "engine: kv_offloading_size asks for ", readable(bytes),
                       ", but the host can pin at most ", readable(room),
                       "; lower it or free some memory");
  const std::size_t frame_bytes = layout.frame_bytes();
  const double on_all_ranks = static_cast<double>(frame_bytes) * communicator.size();
  require(bytes >= on_all_ranks, "engine: kv_offloading_size is ", config.kv_offloading_size,
          " GiB, but one frame of the cache takes ", on_all_ranks / 0x1p30, "; raise it");
  const auto most = static_cast<double>(max_frames(layout.groups));
  const auto frames = static_cast<int>(
      communicator.least(static_cast<std::int64_t>(std::min(bytes / on_all_ranks, most))));
  try {
    return std::make_unique<device::HostFrames>(std::move(driver), frames, frame_bytes);
  } catch (const Error& error) {
    fail<OutOfMemory>("engine: kv_offloading_size asks for ", readable(bytes),
                      ", which could not be pinned (", error.what(), "); lower it");
  }
}

std::int64_t frames_of_override(const EngineConfig& config, const model::CacheGroups& groups) {
  const std::int64_t pages = config.num_pages.value_or(0);
  // Beside the running requests' states, there is room for those that one request saves.
  const std::int64_t states =
      std::int64_t{config.max_running()} + (config.enable_prefix_caching ? 4 : 0);
  std::int64_t frames = groups.state_parts * std::min(pages, states);
  for (const model::PageGroup& group : groups.paged) {
    frames += ceil_div(pages, group.pages_per_frame);
  }
  return frames;
}

PoolSize pool_size(const EngineConfig& config, int frames, std::size_t bytes, int state_parts) {
  if (config.device.is_cuda() || config.num_pages) return {.frames = frames};
  const auto spare = static_cast<int>(host_spare_bytes / (bytes / frames));
  return {.frames = frames, .spare = spare + host_spare_states * state_parts};
}

}  // namespace octavo::engine
