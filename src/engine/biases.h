#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ops/sampling.h"

namespace octavo::engine {

/// Numbers to add to tokens' logits. Copies share one list, which may be as long as the vocabulary.
class Biases {
 public:
  using ByToken = std::map<std::int32_t, float>;

  Biases() = default;
  explicit Biases(const ByToken& biases);
  Biases(std::initializer_list<ByToken::value_type> biases) : Biases(ByToken(biases)) {}

  /// By rising token.
  std::span<const ops::TokenEdit> edits() const;
  /// Where in `edits()` the token is, if it has a bias.
  std::optional<std::size_t> find(std::int32_t token) const;

 private:
  std::shared_ptr<const std::vector<ops::TokenEdit>> edits_;
};

}  // namespace octavo::engine
