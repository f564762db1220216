#pragma once

namespace octavo::device {

/// Whether a kernel that reads memory sequentially should prefetch it in software. AMD's hardware
/// prefetcher keeps up with such a stream by itself, and prefetch instructions a page ahead cost it
/// a quarter of its bandwidth (measured on Zen 4).
inline bool streams_need_prefetch() {
#ifdef __x86_64__
  return !__builtin_cpu_is("amd");
#else
  return true;
#endif
}

}  // namespace octavo::device
