#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/grammar.h"

/// Grammars by llguidance, through the C interface of its shared library.
namespace octavo::engine::llguidance {

/// A model's tokens, indexed for computing masks.
struct Vocabulary;

/// `pieces` holds each token's bytes. One that begins with 0xFF is not text, and a grammar names it
/// by its id. An answer that is complete may go on with any of `end_tokens`, which are not text.
std::shared_ptr<const Vocabulary> make_vocabulary(const std::string& library_path,
                                                  std::span<const std::string> pieces,
                                                  std::vector<std::int32_t> end_tokens);

/// `lark` is in llguidance's dialect of Lark. The first call that needs it compiles it.
std::shared_ptr<const Grammar> make_grammar(std::shared_ptr<const Vocabulary> vocabulary,
                                            std::string lark);

}  // namespace octavo::engine::llguidance
