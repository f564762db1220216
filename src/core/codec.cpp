#include "core/codec.h"

#include <cstddef>
#include <cstring>

namespace octavo {
namespace {

template <class From, class To>
void convert_elements(const std::byte* source, std::byte* target, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    From element;
    std::memcpy(&element, source + i * sizeof(From), sizeof(From));
    const To converted = narrow_to<To>(static_cast<float>(element));
    std::memcpy(target + i * sizeof(To), &converted, sizeof(To));
  }
}

}  // namespace

void convert(const void* source, DType from, void* target, DType to, std::int64_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(target, source, count * size_of(from));
    return;
  }
  visit_float(from, [&]<class From>(From) {
    visit_float(to, [&]<class To>(To) {
      convert_elements<From, To>(static_cast<const std::byte*>(source),
                                 static_cast<std::byte*>(target), count);
    });
  });
}

}  // namespace octavo
