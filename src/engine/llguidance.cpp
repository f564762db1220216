#include "engine/llguidance.h"

#include <dlfcn.h>

#include <array>
#include <cstddef>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "core/check.h"
#include "core/integer.h"
#include "engine/deep_stack.h"

namespace octavo::engine::llguidance {
namespace {

// The library's two option structs. Later versions append fields, so each has zeroed room for them.
struct TokenizerOptions {
  std::uint32_t vocab_size = 0;
  std::uint32_t end_token = 0;
  const std::uint32_t* piece_lengths = nullptr;
  const char* piece_bytes = nullptr;
  const char* tokenizer_json = nullptr;
  bool tokenizes_only_text = false;
  void (*tokenize)() = nullptr;
  bool tokenizes_greedily = true;  ///< then no spelling of a text is forced on the model
  std::array<std::uint64_t, 32> others = {};
};

struct MatcherOptions {
  const void* tokenizer = nullptr;
  std::uint32_t buffer_log_level = 0;
  std::uint32_t stderr_log_level = 0;
  std::array<std::uint64_t, 32> others = {};
};

// tests/python/test_builds.py holds the installed library to the same numbers.
static_assert(offsetof(TokenizerOptions, piece_bytes) == 16 &&
              offsetof(TokenizerOptions, tokenizes_greedily) == 48 &&
              sizeof(TokenizerOptions) == 312);
static_assert(offsetof(MatcherOptions, stderr_log_level) == 12 && sizeof(MatcherOptions) == 272);

/// One of the library's objects.
using Handle = std::unique_ptr<void, void (*)(void*)>;

/// The library is never closed.
class Library {
  void* handle_;

  template <class Function>
  Function* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    require<Error>(symbol != nullptr, "llguidance has no function ", name, "; upgrade it");
    return reinterpret_cast<Function*>(symbol);
  }

  static void* open(const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    require<Error>(handle != nullptr, "llguidance: cannot load ", path, "; install it again");
    return handle;
  }

 public:
  explicit Library(const std::string& path) : handle_(open(path)) {}

#define OCTAVO_IMPORT(name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = find<__VA_ARGS__>("llg_" #name)
  OCTAVO_IMPORT(new_tokenizer, void*(const TokenizerOptions*, char* error, std::size_t));
  OCTAVO_IMPORT(free_tokenizer, void(void*));
  OCTAVO_IMPORT(constraint_init_set_defaults, void(MatcherOptions*, const void* tokenizer));
  OCTAVO_IMPORT(new_matcher, void*(const MatcherOptions*, const char* kind, const char* source));
  OCTAVO_IMPORT(clone_matcher, void*(const void*));
  OCTAVO_IMPORT(free_matcher, void(void*));
  OCTAVO_IMPORT(matcher_consume_token, std::int32_t(void*, std::uint32_t));
  OCTAVO_IMPORT(matcher_compute_mask_into, std::int32_t(void*, std::uint32_t*, std::size_t bytes));
  OCTAVO_IMPORT(matcher_get_error, const char*(void*));
#undef OCTAVO_IMPORT
};

Handle make_tokenizer(const Library& library, std::span<const std::string> pieces,
                      std::int32_t end_token) {
  std::vector<std::uint32_t> lengths;
  std::string bytes;
  for (const std::string& piece : pieces) {
    lengths.push_back(piece.size());
    bytes += piece;
  }
  const TokenizerOptions options{.vocab_size = static_cast<std::uint32_t>(pieces.size()),
                                 .end_token = static_cast<std::uint32_t>(end_token),
                                 .piece_lengths = lengths.data(),
                                 .piece_bytes = bytes.data()};
  std::array<char, 512> error = {};
  void* tokenizer = library.new_tokenizer(&options, error.data(), error.size());
  require(tokenizer != nullptr, "llguidance cannot use the tokenizer: ", error.data());
  return {tokenizer, library.free_tokenizer};
}

}  // namespace

struct Vocabulary {
  Library library;
  int size;
  std::vector<std::int32_t> end_tokens;  ///< the library knows of the first alone
  Handle tokenizer;
};

namespace {

class LarkMatcher final : public Matcher {
 public:
  LarkMatcher(std::shared_ptr<const Vocabulary> vocabulary, void* matcher)
      : vocabulary_(std::move(vocabulary)), matcher_(matcher, library().free_matcher) {}

  std::unique_ptr<Matcher> clone() const override {
    return std::make_unique<LarkMatcher>(vocabulary_, library().clone_matcher(matcher_.get()));
  }

  void advance(std::int32_t token, std::span<std::uint32_t> mask) override {
    check(library().matcher_consume_token(matcher_.get(), token));
    write_mask(mask);
  }

  void write_mask(std::span<std::uint32_t> mask) {
    check(library().matcher_compute_mask_into(matcher_.get(), mask.data(), mask.size_bytes()));
    const std::int32_t end = vocabulary_->end_tokens.front();
    const std::uint32_t may_end = (mask[end / 32] >> (end % 32)) & 1;
    for (const std::int32_t token : vocabulary_->end_tokens) {
      mask[token / 32] |= may_end << (token % 32);
    }
  }

 private:
  const Library& library() const { return vocabulary_->library; }

  /// A message may end in a dump of the parser's state, which is left out.
  void check(std::int32_t status) const {
    if (status == 0) return;
    const char* error = library().matcher_get_error(matcher_.get());
    const std::string_view message = error != nullptr ? error : "llguidance gave no reason";
    require(!message.starts_with("NoExtension"), "it allows no token");
    fail(message.substr(0, message.find("\n<state>")));
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  Handle matcher_;
};

class LarkGrammar final : public Grammar {
 public:
  LarkGrammar(std::shared_ptr<const Vocabulary> vocabulary, std::string source)
      : vocabulary_(std::move(vocabulary)), source_(std::move(source)) {}

  const Mask& first_mask() const override { return compiled().first_mask; }
  std::unique_ptr<Matcher> start() const override { return compiled().matcher.clone(); }

 private:
  struct Compiled {
    LarkMatcher matcher;  ///< before the first token
    Mask first_mask;
  };

  const Compiled& compiled() const {
    const std::scoped_lock lock(compiling_);
    // The compiler recurses along a schema's references, as deep as the source is long.
    const std::size_t stack_bytes = (std::size_t{8} << 20) + 2048 * source_.size();
    if (!compiled_) run_on_deep_stack(stack_bytes, [&] { compiled_ = compile(); });
    return *compiled_;
  }

  Compiled compile() const {
    const Library& library = vocabulary_->library;
    MatcherOptions options;
    library.constraint_init_set_defaults(&options, vocabulary_->tokenizer.get());
    options.buffer_log_level = options.stderr_log_level = 0;  // a log would quote the request
    Compiled result{
        .matcher = {vocabulary_, library.new_matcher(&options, "lark", source_.c_str())},
        .first_mask = Mask(ceil_div(vocabulary_->size, 32))};
    result.matcher.write_mask(result.first_mask);
    return result;
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  std::string source_;
  mutable std::mutex compiling_;
  mutable std::optional<Compiled> compiled_;
};

}  // namespace

std::shared_ptr<const Vocabulary> make_vocabulary(const std::string& library_path,
                                                  std::span<const std::string> pieces,
                                                  std::vector<std::int32_t> end_tokens) {
  require(!end_tokens.empty(), "a grammar needs an end-of-sequence token, and the model has none");
  for (const std::int32_t token : end_tokens) {
    require(token >= 0 && token < std::ssize(pieces), "llguidance: end token ", token,
            " is not among the ", pieces.size(), " of the vocabulary");
  }
  const Library library(library_path);
  Handle tokenizer = make_tokenizer(library, pieces, end_tokens.front());
  return std::make_shared<Vocabulary>(Vocabulary{library, static_cast<int>(pieces.size()),
                                                 std::move(end_tokens), std::move(tokenizer)});
}

std::shared_ptr<const Grammar> make_grammar(std::shared_ptr<const Vocabulary> vocabulary,
                                            std::string lark) {
  require(lark.find('\0') == std::string::npos, "a grammar cannot hold a NUL character");
  return std::make_shared<LarkGrammar>(std::move(vocabulary), std::move(lark));
}

}  // namespace octavo::engine::llguidance
