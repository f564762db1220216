#include "device/driver.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <optional>
#include <utility>

#include "core/check.h"

namespace octavo::device {
namespace {

/// What follows `key` on the first line of a file that starts with it.
std::optional<std::string> read_field(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t value = line.find_first_not_of(" \t:", key.size());
    if (line.starts_with(key) && value != std::string::npos) return line.substr(value);
  }
  return std::nullopt;
}

std::optional<std::size_t> read_number(const std::string& path, std::string_view key = "") {
  std::size_t number = 0;
  if (std::istringstream(read_field(path, key).value_or("")) >> number) return number;
  return std::nullopt;
}

/// Lowers `info` to a control group's limit, if it has one. File cache can be reclaimed, so only
/// anonymous memory counts as used.
void apply_limit(MemoryInfo& info, const std::string& folder, const char* limit_file,
                 std::string_view used_key) {
  const auto limit = read_number(folder + limit_file);
  if (!limit) return;
  const std::size_t used = read_number(folder + "/memory.stat", used_key).value_or(0);
  info.total = std::min(info.total, *limit);
  info.free = std::min(info.free, *limit - std::min(*limit, used));
}

class CpuEvent final : public Event {
 public:
  void record(Stream /*stream*/) override { time_ = std::chrono::steady_clock::now(); }
  void wait() override {}
  bool has_passed() const override { return true; }
  double seconds_since(const Event& start) const override {
    return std::chrono::duration<double>(time_ - dynamic_cast<const CpuEvent&>(start).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class CpuDriver final : public Driver {
 public:
  Device device() const override { return Device::cpu(); }

  std::string name() const override {
    return read_field("/proc/cpuinfo", "model name").value_or("CPU");
  }

  MemoryInfo memory() const override {
    const auto free_kib = read_number("/proc/meminfo", "MemAvailable");
    const auto total_kib = read_number("/proc/meminfo", "MemTotal");
    require<DeviceError>(free_kib && total_kib, "device.memory: cannot read /proc/meminfo");
    MemoryInfo info{.free = *free_kib * 1024, .total = *total_kib * 1024};
    const std::string groups = "/sys/fs/cgroup";
    apply_limit(info, groups, "/memory.max", "anon ");
    apply_limit(info, groups + read_field("/proc/self/cgroup", "0::").value_or(""), "/memory.max",
                "anon ");
    apply_limit(info, groups + "/memory", "/memory.limit_in_bytes", "total_rss ");
    return info;
  }

  Allocation allocate(std::size_t bytes) const override {
    const std::size_t length = std::max<std::size_t>(bytes, 1);
    void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): MAP_FAILED is how mmap reports failure
    require<OutOfMemory>(data != MAP_FAILED, "device.allocate: the host cannot provide ",
                         bytes >> 20, " MiB");
    return {data, [length](void* mapped) { munmap(mapped, length); }};
  }

  Allocation allocate_pinned(std::size_t bytes) const override { return allocate(bytes); }

  void copy(void* target, const void* source, std::size_t bytes, Stream /*stream*/) const override {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }

  void fill(void* target, int byte, std::size_t bytes, Stream /*stream*/) const override {
    if (bytes > 0) std::memset(target, byte, bytes);
  }

  std::shared_ptr<const Stream> make_stream() const override { return std::make_shared<Stream>(); }
  std::unique_ptr<Event> make_event() const override { return std::make_unique<CpuEvent>(); }
  void synchronize(Stream /*stream*/) const override {}

  Graph capture(Stream /*stream*/, std::function<void()> work) const override {
    return [work = std::move(work)](Stream /*stream*/) { work(); };
  }

  bool is_capturing(Stream /*stream*/) const override { return false; }
};

}  // namespace

std::shared_ptr<const Driver> open_cpu() { return std::make_shared<CpuDriver>(); }

}  // namespace octavo::device
