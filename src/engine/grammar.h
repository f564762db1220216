#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace octavo::engine {

/// A set of tokens, as `ops::SampleRule::allowed`: one bit for each token of the vocabulary.
using Mask = std::vector<std::uint32_t>;

/// Follows one answer through a grammar.
class Matcher {
 public:
  virtual ~Matcher() = default;
  /// Takes the answer's next token, and fills `mask` with those that may follow. Throws if it
  /// cannot go on.
  virtual void advance(std::int32_t token, std::span<std::uint32_t> mask) = 0;
  /// One that goes on from the same place by itself.
  virtual std::unique_ptr<Matcher> clone() const = 0;
};

/// The answers that a request may give. Requests share it, and any thread may call it.
class Grammar {
 public:
  virtual ~Grammar() = default;
  /// The tokens that an answer may begin with. Throws `InvalidArgument` if the grammar is bad.
  virtual const Mask& first_mask() const = 0;
  virtual std::unique_ptr<Matcher> start() const = 0;
};

}  // namespace octavo::engine
