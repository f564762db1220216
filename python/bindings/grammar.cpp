// octavo._core.grammar: grammars for the engine, which follows them through llguidance.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <utility>

#include "engine/llguidance.h"
#include "engine/submission.h"
#include "engine/token_rules.h"
#include "gil.h"
#include "module.h"

namespace octavo::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
namespace llguidance = engine::llguidance;

// Python holds references of its own, so that the engine can drop its share without the GIL.
struct Vocabulary {
  std::shared_ptr<const llguidance::Vocabulary> shared;
};

struct Grammar {
  std::shared_ptr<const engine::Grammar> shared;
  std::atomic<bool> is_compiled = false;
};

void make_vocabulary(Vocabulary* self, const std::string& library_path,
                     const std::vector<nb::bytes>& pieces, std::vector<std::int32_t> end_tokens) {
  std::vector<std::string> copies;
  copies.reserve(pieces.size());
  for (const nb::bytes& piece : pieces) copies.emplace_back(piece.c_str(), piece.size());
  const WithoutGil released;
  new (self) Vocabulary{llguidance::make_vocabulary(library_path, copies, std::move(end_tokens))};
}

void make_grammar(Grammar* self, const Vocabulary& vocabulary, std::string lark) {
  new (self) Grammar{llguidance::make_grammar(vocabulary.shared, std::move(lark))};
}

Grammar* any_tokens(int vocab_size) { return new Grammar{engine::any_tokens(vocab_size)}; }

Grammar* without_runs(const Grammar& base, std::vector<engine::TokenRun> runs) {
  return new Grammar{engine::without_runs(base.shared, std::move(runs))};
}

Grammar* with_thought_budget(const Grammar& base, int tokens, engine::TokenRun opener,
                             engine::TokenRun closer, bool has_begun,
                             std::optional<std::vector<std::int32_t>> lead_in) {
  return new Grammar{engine::with_thought_budget(base.shared, {.tokens = tokens,
                                                               .opener = std::move(opener),
                                                               .closer = std::move(closer),
                                                               .has_begun = has_begun,
                                                               .lead_in = std::move(lead_in)})};
}

void compile(Grammar& grammar) {
  grammar.shared->first_mask();
  grammar.is_compiled = true;
}

}  // namespace

void bind_grammar(const nb::module_& module) {
  nb::class_<Vocabulary>(module, "Vocabulary")
      .def("__init__", make_vocabulary, "library_path"_a, "pieces"_a, "end_tokens"_a,
           "One piece a token; one that begins with 0xFF is not text.");

  nb::class_<Grammar>(module, "Grammar")
      .def("__init__", make_grammar, "vocabulary"_a, "lark"_a)
      .def_static("any_tokens", any_tokens, "vocab_size"_a)
      .def("without_runs", without_runs, "runs"_a, "src/engine/token_rules.h explains it.")
      .def("with_thought_budget", with_thought_budget, "tokens"_a, nb::kw_only(), "opener"_a,
           "closer"_a, "has_begun"_a, "lead_in"_a = nb::none(),
           "src/engine/token_rules.h explains it.")
      .def("compile", compile, nb::call_guard<WithoutGil>(),
           "Raises ValueError if the grammar is bad. It does its work once.")
      .def("is_compiled", [](const Grammar& grammar) { return grammar.is_compiled.load(); })
      .def(
          "constrain",
          [](const Grammar& grammar, engine::Submission& request) {
            request.grammar = grammar.shared;
          },
          "request"_a, "The request must have the end tokens among its stop tokens.");
}

}  // namespace octavo::python
