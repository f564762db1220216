#include "engine/memory_budget.h"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <utility>

#include "core/check.h"
#include "core/integer.h"

namespace octavo::engine {
namespace {

/// Left free on a GPU for what is not counted: cuBLASLt, kernels that are loaded on first use, and
/// the rounding of allocations.
constexpr std::size_t gpu_margin = std::size_t{3} << 29;
/// What the prefix cache may add to the host's resident memory, beyond the most that requests held.
constexpr std::size_t host_spare_bytes = std::size_t{256} << 20;

std::size_t minus(std::size_t have, std::size_t spent) { return have - std::min(have, spent); }

std::string readable(double bytes) {
  const bool is_large = bytes >= 0x1p30;
  return concat(std::fixed, std::setprecision(1), bytes / (is_large ? 0x1p30 : 0x1p20),
                is_large ? " GiB" : " MiB");
}

}  // namespace

MemoryBudget::MemoryBudget(EngineConfig config, device::MemoryInfo memory)
    : config_(std::move(config)) {
  const bool is_gpu = config_.device.is_cuda();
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

int MemoryBudget::count_pages(const std::vector<model::CacheNeed>& needs, std::size_t used) const {
  std::size_t page_bytes = 0;
  std::size_t wide_page_bytes = 0;
  for (std::size_t layer = 0; layer < needs.size(); ++layer) {
    const std::size_t elements = config_.page_size * needs[layer].elements_per_token();
    page_bytes += elements * size_of(config_.cache_formats[layer].dtype);
    wide_page_bytes += elements * size_of(DType::bf16);
  }

  if (config_.num_pages) {
    const int pages = *config_.num_pages;
    const std::size_t room = minus(usable_, used);
    require<OutOfMemory>(std::cmp_less_equal(pages, room / page_bytes), "engine: ", pages,
                         " pages need ", readable(static_cast<double>(page_bytes) * pages),
                         ", but ", config_.device, " has ", readable(room),
                         " left for the cache; lower num_gpu_blocks_override");
    return pages;
  }

  // A whole number of 16-bit pages, so that FP8 gets exactly twice as many.
  const std::size_t room = minus(allowed_, used) / wide_page_bytes * wide_page_bytes;
  const std::size_t pages = room / page_bytes;
  const std::size_t needed = ceil_div(config_.max_model_len, config_.page_size);
  require<OutOfMemory>(
      pages >= (config_.fit_model_len ? 1 : needed), "engine: one request of max_model_len (",
      config_.max_model_len, " tokens) needs ", readable(needed * page_bytes), " of cache, but ",
      readable(room), " (", pages * config_.page_size, " tokens) is left on ", config_.device,
      " after weights and activations; lower max_model_len",
      allowed_ < usable_ ? ", raise gpu_memory_utilization" : "",
      page_bytes * 2 > wide_page_bytes ? ", use kv_cache_dtype fp8" : "", " or free some memory");
  return static_cast<int>(std::min<std::size_t>(pages, std::numeric_limits<int>::max()));
}

PoolSize pool_size(const EngineConfig& config, int pages, std::size_t bytes) {
  if (config.device.is_cuda() || config.num_pages) return {.pages = pages};
  return {.pages = pages, .spare = static_cast<int>(host_spare_bytes / (bytes / pages))};
}

}  // namespace octavo::engine
