#pragma once

#include <sstream>
#include <string>

#include "octavo/error.h"

namespace octavo {

/// Joins printable values into one string.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Exception = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... message) {
  throw Exception(concat(message...));
}

/// Throws unless `condition` holds. The message is only put together on failure.
template <class Exception = InvalidArgument, class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) fail<Exception>(message...);
}

}  // namespace octavo
