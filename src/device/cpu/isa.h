#pragma once

#include <cstdint>
#include <string_view>

namespace octavo::device {

/// The CPU instruction sets that kernels are compiled for. Each includes the ones before it.
enum class Isa : std::uint8_t { baseline, avx2, avx512, avx512_bf16 };

std::string_view name_of(Isa isa);

/// The widest set that this CPU has, or the one that OCTAVO_CPU_ISA names. Throws if that is
/// unknown or more than the CPU has.
Isa choose_isa();

/// A table of function pointers. Each compilation of a kernel source specialises this for its own
/// instruction set, up to `Table::widest_isa`.
template <class Table, Isa>
Table compiled_kernels();

/// The fastest kernels that need no more than `isa`.
template <class Table>
Table kernels_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa >= Table::widest_isa) return compiled_kernels<Table, Table::widest_isa>();
  if (isa == Isa::avx512) return compiled_kernels<Table, Isa::avx512>();
  if (isa == Isa::avx2) return compiled_kernels<Table, Isa::avx2>();
#endif
  return compiled_kernels<Table, Isa::baseline>();
}

}  // namespace octavo::device
