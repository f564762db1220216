#include "device/cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/check.h"

namespace octavo::device {
namespace {

constexpr std::array<std::string_view, 4> names = {"baseline", "avx2", "avx512", "avx512_bf16"};

Isa detect_isa() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which Clang cannot ask for by name.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  const bool has_dots =
      __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
  return has_dots ? Isa::avx512_bf16 : Isa::avx512;
#else
  return Isa::baseline;
#endif
}

}  // namespace

std::string_view name_of(Isa isa) { return names[static_cast<int>(isa)]; }

Isa choose_isa() {
  const Isa widest = detect_isa();
  const char* wanted = std::getenv("OCTAVO_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return widest;
  const auto index = std::ranges::find(names, wanted) - names.begin();
  require(index < std::ssize(names), "cpu: OCTAVO_CPU_ISA is '", wanted,
          "', but it must be baseline, avx2, avx512 or avx512_bf16");
  require<DeviceError>(static_cast<Isa>(index) <= widest, "cpu: OCTAVO_CPU_ISA is ", wanted,
                       ", but this CPU only goes up to ", name_of(widest), "; lower or unset it");
  return static_cast<Isa>(index);
}

}  // namespace octavo::device
