// Shapes, strides, formats and options, drawn at random and held to the reference.
// OCTAVO_TEST_SEEDS=N draws N cases.

#include <cstdlib>

#include "attention/conformance.h"
#include "core/check.h"
#include "core/random.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Property);

class Dice {
 public:
  explicit Dice(int seed) : seed_(seed) {}

  int below(int limit) { return static_cast<int>(random_bits(seed_, draws_++) % limit); }
  bool one_in(int odds) { return below(odds) == 0; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

 private:
  int seed_;
  int draws_ = 0;
};

void draw_tensors(Dice& dice, Case& c) {
  c.kv_heads = dice.among({1, 2, 3});
  c.heads = c.kv_heads * dice.among({1, 2, 4, 7});
  c.head_dim = dice.among({32, 64, 80, 96, 128, 192, 256, 320, 512});
  c.query = dice.among({DType::bf16, DType::f16, DType::e4m3});
  c.cache = cache_formats[dice.below(cache_formats.size())];
  c.k_scale = dice.among({1.0F, 0.25F, 0.7F});
  c.v_scale = dice.among({1.0F, 0.03F, 5.0F});
  c.per_head_scales = dice.one_in(2);
  c.page_size = dice.among({1, 3, 16, 64});
  c.layout = dice.among({Layout::nhd, Layout::hnd, Layout::interleaved, Layout::ragged});
  c.strided = dice.one_in(2);
  c.padding_rows = dice.among({0, 0, 5});
}

void draw_options(Dice& dice, Case& c) {
  c.causal = !dice.one_in(4);
  c.window = dice.one_in(3) ? 1 + dice.below(200) : 0;
  c.soft_cap = dice.among({0.0F, 0.0F, 2.0F, 30.0F});
  c.alibi = dice.one_in(4);
  if (dice.one_in(3)) c.sinks = {2, -1, 5};
  c.custom_mask =
      dice.among({CustomMask::none, CustomMask::none, CustomMask::tree, CustomMask::full});
  c.allow_splits = !dice.one_in(4);
  c.math = dice.one_in(5) ? Math::fast : Math::exact;
  if (dice.one_in(3)) c.softmax_scale = 0.04F;
}

void draw_batch(Dice& dice, Case& c) {
  c.cascade = c.layout != Layout::ragged && c.window == 0 && !c.alibi &&
              c.custom_mask != CustomMask::full && dice.one_in(2);
  c.shared_pages = c.cascade ? dice.below(300 / c.page_size) : 0;
  for (int requests = 1 + dice.below(5); requests > 0; --requests) {
    const int queries = dice.among({1, 1, dice.below(6), dice.below(70)});
    const int keys = dice.below(dice.among({20, 300, queries < 6 ? 2500 : 300}));
    c.requests.push_back(
        {queries, keys + (c.cascade ? queries + c.shared_pages * c.page_size : 0)});
  }
}

TEST_P(Property, RandomCasesMatchTheReference) {
  const char* seeds = std::getenv("OCTAVO_TEST_SEEDS");
  for (int seed = 0; seed < (seeds != nullptr ? std::stoi(seeds) : 200); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Dice dice(seed);
    Case c;
    draw_tensors(dice, c);
    draw_options(dice, c);
    draw_batch(dice, c);
    expect_reference(c);
  }
}

}  // namespace
}  // namespace octavo::attention::test
