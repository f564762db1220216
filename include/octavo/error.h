#pragma once

#include <stdexcept>

namespace octavo {

/// The base of everything Octavo throws. The message is one line: the operation, then the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument is malformed or not supported. Nothing was changed.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Host or device memory ran out.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A device, its driver or one of its libraries is missing or failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace octavo
