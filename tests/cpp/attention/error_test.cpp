// Bad arguments are refused with a message that names them.

#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "attention/conformance.h"
#include "device/tensor.h"

namespace octavo::attention::test {
namespace {

OCTAVO_CONFORMANCE_SUITE(Errors);

/// A way to spoil valid arguments, and a part of the message that it must bring.
template <class Arguments>
struct Fault {
  const char* message;
  std::function<void(Arguments&)> spoil;
};

template <class Arguments>
void expect_refusals(const Arguments& valid, const std::function<void(const Arguments&)>& call,
                     std::initializer_list<Fault<Arguments>> faults) {
  call(valid);
  for (const Fault<Arguments>& fault : faults) {
    Arguments spoiled = valid;
    fault.spoil(spoiled);
    try {
      call(spoiled);
      ADD_FAILURE() << "accepted, instead of: " << fault.message;
    } catch (const InvalidArgument& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr(fault.message));
    }
  }
}

/// 21 tokens and 4/2 heads of size 64, on 5 + 3 of 11 pages.
Case small_case() { return {.requests = {{1, 70}, {20, 33}}, .per_head_scales = true}; }

struct Construction {
  CacheSpec spec;
  Options options;
};

TEST_P(Errors, Options) {
  const Construction valid{{driver().device(), DType::e4m3, 8, 16, 2, 64}, {.num_heads = 4}};
  expect_refusals<Construction>(
      valid, [&](const Construction& a) { make_attention(a.spec, a.options); },
      {{"8-bit or 16-bit format", [](auto& a) { a.spec.dtype = DType::f32; }},
       {"no empty axis", [](auto& a) { a.spec.page_size = 0; }},
       {"no empty axis", [](auto& a) { a.spec.num_kv_heads = 0; }},
       {"num_heads is 0", [](auto& a) { a.options.num_heads = 0; }},
       {"num_heads is 3", [](auto& a) { a.options.num_heads = 3; }},
       {"window is -1", [](auto& a) { a.options.window = -1; }},
       {"soft_cap is -1", [](auto& a) { a.options.soft_cap = -1; }},
       {"soft_cap is inf", [](auto& a) { a.options.soft_cap = INFINITY; }},
       {"2 alibi_slopes for 4 heads", [](auto& a) { a.options.alibi_slopes.resize(2); }},
       {"alibi_slopes hold nan", [](auto& a) { a.options.alibi_slopes.resize(4, NAN); }},
       {"max_cascade_tokens is -1", [](auto& a) { a.options.limits.max_cascade_tokens = -1; }},
       {"must be positive", [](auto& a) { a.options.limits.max_page_ids = 0; }},
       {"4 heads allow at most", [](auto& a) { a.options.limits.max_query_tokens = 1 << 29; }}});
}

TEST(ErrorsWithoutDevice, ACascadesRowsAreNumberedInAnInt) {
  const auto make = [](int tokens) {
    const Limits limits{.max_query_tokens = 1 << 30, .max_cascade_tokens = tokens};
    return Attention({Device::cpu(), DType::e4m3, 8, 16, 1, 64},
                     {.num_heads = 1, .kernels = Kernels::reference, .limits = limits});
  };
  EXPECT_NO_THROW(make(1 << 29));
  EXPECT_THAT([&] { make((1 << 29) + 1); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("at most 536870912")));
}

TEST(ErrorsWithoutDevice, ReferenceKernelsNeedAHostCache) {
  const CacheSpec spec{Device::cuda(), DType::e4m3, 8, 16, 2, 64};
  EXPECT_THROW(Attention(spec, {.num_heads = 4, .kernels = Kernels::reference}), InvalidArgument);
}

TEST_P(Errors, Metadata) {
  const Problem problem(driver(), small_case());
  Attention attention = make_attention(
      problem.cache().spec(),
      {.num_heads = 4, .limits = {.max_requests = 2, .max_query_tokens = 21, .max_page_ids = 8}});
  expect_refusals<PageTable>(
      problem.table(), [&](const PageTable& t) { attention.plan(t.batch()); },
      {{"request 1 names page -1", [](auto& t) { t.page_ids[7] = -1; }},
       {"request 0 names page 11, but the cache has 11 pages", [](auto& t) { t.page_ids[0] = 11; }},
       {"has 49 keys, but its 3 pages hold only 48", [](auto& t) { t.kv_lengths[1] = 49; }},
       {"kv length of -1", [](auto& t) { t.kv_lengths[0] = -1; }},
       {"query_offsets fall from 22 to 21", [](auto& t) { t.query_offsets[1] = 22; }},
       {"query_offsets start at 1", [](auto& t) { t.query_offsets[0] = 1; }},
       {"page_offsets fall from 9 to 8", [](auto& t) { t.page_offsets[1] = 9; }},
       {"page_offsets start at -1", [](auto& t) { t.page_offsets[0] = -1; }},
       {"need 3 query_offsets, but there are 0", [](auto& t) { t.query_offsets.clear(); }},
       {"need 3 page_offsets, but there are 2", [](auto& t) { t.page_offsets.pop_back(); }},
       {"end at 8, but there are 7 page_ids", [](auto& t) { t.page_ids.resize(7); }},
       {"max_query_tokens is 21", [](auto& t) { t.query_offsets[2] = 22; }},
       {"max_page_ids is 8", [](auto& t) { t.page_offsets[2] = 9; }},
       {"max_requests is 2", [](auto& t) {
          t = {{0, 0, 0, 0}, {0, 0, 0}, {0, 0, 0, 0}, {}};
        }}});
}

TEST_P(Errors, PagesPastTheLastKeyMayHoldAnything) {
  const Case c{.requests = {{20, 33}}};
  const Problem problem(driver(), c);
  PageTable table = problem.table();
  table.page_offsets[1] = 5;
  table.page_ids[3] = -1;
  table.page_ids[4] = 1 << 30;
  Attention attention = make_attention(problem.cache().spec(), c.options());
  attention.plan(table.batch());
  problem.run(attention);
  EXPECT_TRUE(is_close(c, problem.take_result(), reference_result(c)));
}

TEST_P(Errors, Cache) {
  const Problem problem(driver(), small_case());
  expect_refusals<KvCache>(
      problem.cache(), [](const KvCache& c) { c.spec(); },
      {{"k must be [pages, slots", [](auto& c) { c.k = c.k.select(0, 0).select(0, 0); }},
       {"but v is fp8_e5m2", [](auto& c) { c.v.dtype = DType::e5m2; }},
       {"but v is fp8_e4m3[10, ", [](auto& c) { c.v.shape[0] = 10; }},
       {"but it is float32", [](auto& c) { c.k.dtype = c.v.dtype = DType::f32; }},
       {"but it is bool", [](auto& c) { c.k.dtype = c.v.dtype = DType::boolean; }},
       {"every axis needs", [](auto& c) { c.k.shape[1] = c.v.shape[1] = 0; }},
       {"the same strides", [](auto& c) { c.v.strides[1] *= 2; }},
       {"head_dim must be contiguous", [](auto& c) { c.k.strides[3] = c.v.strides[3] = 2; }},
       {"has no data", [](auto& c) { c.v.data = nullptr; }},
       {"k_scale is 0", [](auto& c) { c.k_scale.value = 0; }},
       {"v_scale is nan", [](auto& c) { c.v_scale.value = std::nanf(""); }},
       {"not subnormal", [](auto& c) { c.v_scale.value = 1e-40F; }},
       {"k_scale must be float32[2]", [](auto& c) { c.k_scale.per_head.shape[0] = 1; }}});
}

TEST(ErrorsWithoutDevice, PerHeadScalesArePositiveAndNormal) {
  const auto host = device::open(Device::cpu());
  const Problem problem(*host, small_case());
  for (const float scale : {-2.0F, 1e-40F}) {
    *problem.cache().v_scale.per_head.slice(0, 1, 1).as<float>() = scale;
    EXPECT_THAT([&] { problem.cache().spec(); },
                testing::ThrowsMessage<InvalidArgument>(
                    testing::HasSubstr(scale < 0 ? "v_scale of head 1 is -2" : "not subnormal")));
  }
}

struct RunArguments {
  TensorView q;
  KvCache cache;
  TensorView out;
  RunOptions options;

  void set_rows(int rows) { q.shape[0] = out.shape[0] = options.lse.shape[0] = rows; }
};

TEST_P(Errors, Run) {
  const Problem problem(driver(), small_case());
  Attention attention = make_attention(problem.cache().spec(), {.num_heads = 4});
  EXPECT_THAT([&] { problem.run(attention); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("call plan first")));
  attention.plan(problem.table().batch());

  const RunArguments valid{problem.q(), problem.cache(), problem.out(), problem.run_options()};
  const auto run = [&](const RunArguments& a) { attention.run(a.q, a.cache, a.out, a.options); };
  // A tensor that grows or shifts needs room, or it would also be refused for overlapping another.
  const device::Tensor room(driver(), DType::f32, {3, 2 * valid.q.elements()});
  const auto spread_out = [&](RunArguments& a) -> RunArguments& {
    a.q.data = room.select(0, 0).data;
    a.out.data = room.select(0, 1).data;
    a.options.lse.data = room.select(0, 2).data;
    return a;
  };
  expect_refusals<RunArguments>(
      valid, run,
      {{"q has 20 tokens, but the plan's query_offsets end at 21", [](auto& a) { a.set_rows(20); }},
       {"set allow_padding", [&](auto& a) { spread_out(a).set_rows(22); }},
       {"but the plan is for", [](auto& a) { a.cache.k.dtype = a.cache.v.dtype = DType::e5m2; }},
       {"q must be [tokens, 4, 64]", [](auto& a) { a.q.shape[1] = 2; }},
       {"on cuda:7", [](auto& a) { a.q.device = Device::cuda(7); }},
       {"q must be fp8_e4m3, bfloat16, float16 or", [](auto& a) { a.q.dtype = DType::e5m2; }},
       {"out must be bfloat16", [](auto& a) { a.q.dtype = a.out.dtype = DType::e4m3; }},
       {"q has no data", [](auto& a) { a.q.data = nullptr; }},
       {"head_dim of out must be contiguous", [](auto& a) { a.out.strides[2] = 2; }},
       {"but out is float16", [](auto& a) { a.out.dtype = DType::f16; }},
       {"but out is bfloat16[20, ", [](auto& a) { a.out.shape[0] = 20; }},
       {"softmax_scale is -1", [](auto& a) { a.options.softmax_scale = -1.0F; }},
       {"lse must be float32[21, 4]", [](auto& a) { a.options.lse.dtype = DType::bf16; }},
       {"sinks must be float32[4]", [](auto& a) { a.options.sinks = a.options.lse; }},
       {"the options have no custom_mask", [](auto& a) { a.options.mask = a.options.lse; }},
       {"lse has no data", [](auto& a) { a.options.lse.data = nullptr; }}});
  if (on_gpu()) {
    expect_refusals<RunArguments>(
        valid, run,
        {{"16", [&](auto& a) { a.q.data = spread_out(a).q.slice(2, 1, 1).data; }},
         {"16", [&](auto& a) { spread_out(a).out.strides[0] += 1; }},
         {"16", [](auto& a) { a.cache.v.data = a.cache.v.slice(3, 8, 1).data; }},
         {"16", [](auto& a) { a.cache.k.strides[1] = a.cache.v.strides[1] -= 8; }},
         {"cannot be negative", [](auto& a) { a.cache.k.strides[0] = a.cache.v.strides[0] *= -1; }},
         {"multiples of more than 16 bytes",
          [](auto& a) { a.cache.k.strides[0] = a.cache.v.strides[0] = (1LL << 36) + 16; }}});
  }
  driver().synchronize({});
}

TEST_P(Errors, CustomMask) {
  Case c = small_case();
  c.custom_mask = CustomMask::full;
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  problem.plan(attention);
  expect_refusals<RunOptions>(
      problem.run_options(),
      [&](const RunOptions& o) { attention.run(problem.q(), problem.cache(), problem.out(), o); },
      {{"there is no mask", [](auto& o) { o.mask = {}; }},
       {"mask must be bool[21, columns]", [](auto& o) { o.mask.dtype = DType::i32; }},
       {"mask must be bool[21, columns]", [](auto& o) { o.mask.shape[0] = 20; }},
       {"needs 70 columns of the mask", [](auto& o) { o.mask.shape[1] = 69; }},
       {"mask has no data", [](auto& o) { o.mask.data = nullptr; }}});
  driver().synchronize({});
}

TEST_P(Errors, Cascade) {
  const Case c{.requests = {{1, 70}, {3, 35}}, .shared_pages = 2, .cascade = true};
  const Problem problem(driver(), c);
  expect_refusals<Construction>(
      {problem.cache().spec(), c.options()},
      [&](const Construction& a) { make_attention(a.spec, a.options); },
      {{"cannot have a window", [](auto& a) { a.options.window = 9; }},
       {"cannot have alibi_slopes", [](auto& a) { a.options.alibi_slopes.resize(4); }},
       {"cannot have a full custom_mask",
        [](auto& a) { a.options.custom_mask = CustomMask::full; }},
       {"cannot have ragged", [](auto& a) { a.spec.num_pages = a.spec.page_size = 0; }}});
  Attention attention = make_attention(problem.cache().spec(), c.options());
  expect_refusals<PageTable>(
      problem.table(), [&](const PageTable& t) { attention.plan(t.batch()); },
      {{"shared_pages is -1", [](auto& t) { t.shared_pages = -1; }},
       {"the query of request 1 starts at position 31", [](auto& t) { t.kv_lengths[1] = 34; }},
       {"first 2 pages of request 1 are not", [](auto& t) { t.page_ids[6] = t.page_ids[2]; }},
       {"max_cascade_tokens is 4", [](auto& t) {
          t.query_offsets = {0, 2, 5};
        }}});
}

struct RaggedTable {
  std::vector<std::int32_t> query_offsets, kv_offsets, kv_lengths;
};

TEST_P(Errors, RaggedMetadata) {
  const Problem problem(driver(), {.requests = {{1, 70}, {20, 33}}, .layout = Layout::ragged});
  Attention attention = make_attention(problem.cache().spec(), {.num_heads = 4});
  expect_refusals<RaggedTable>(
      {{0, 1, 21}, {0, 80, 128}, {70, 33}},
      [&](const RaggedTable& t) {
        attention.plan_ragged({t.query_offsets, t.kv_offsets, t.kv_lengths});
        problem.run(attention);
      },
      {{"need 1 query_offsets", [](auto& t) { t.query_offsets.clear(); }},
       {"need 3 kv_offsets", [](auto& t) { t.kv_offsets.pop_back(); }},
       {"kv_offsets start at -1", [](auto& t) { t.kv_offsets[0] = -1; }},
       {"kv_offsets fall from 129 to 128", [](auto& t) { t.kv_offsets[1] = 129; }},
       {"1 kv_lengths for 2 requests", [](auto& t) { t.kv_lengths.pop_back(); }},
       {"kv length of -1", [](auto& t) { t.kv_lengths[0] = -1; }},
       {"81 keys, but kv_offsets give it 80 rows", [](auto& t) { t.kv_lengths[0] = 81; }},
       {"needs 177 rows of K and V", [](auto& t) {
          t.kv_offsets = {0, 144, 177};
        }}});
  EXPECT_THAT([&] { attention.plan(problem.table().batch()); },
              testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("call plan_ragged")));
  driver().synchronize({});
}

TEST_P(Errors, Merge) {
  const Mirror out(driver(), DType::bf16, {3, 2, 64});
  const Mirror lse(driver(), DType::f32, {3, 2});
  const State state{out.resident, lse.resident};
  expect_refusals<std::vector<State>>(
      {state, state}, [&](const std::vector<State>& parts) { merge(parts, state); },
      {{"there are 0 states", [](auto& s) { s.clear(); }},
       {"there are 33 states", [](auto& s) { s.resize(33); }},
       {"out must be [tokens, 2, 64]", [](auto& s) { s[1].out.shape[1] = 1; }},
       {"a state's is float16", [](auto& s) { s[1].out.dtype = DType::f16; }},
       {"lse must be float32[3, 2]", [](auto& s) { s[0].lse = {}; }}});
  driver().synchronize({});
}

struct AppendArguments {
  TensorView k;
  TensorView v;
  TensorView slots;
};

TEST_P(Errors, Append) {
  const Problem problem(driver(), small_case());
  const Mirror rows(driver(), DType::bf16, {3, 2, 64});
  const Mirror slots(driver(), DType::i64, {3});  // every slot is -1
  expect_refusals<AppendArguments>(
      {rows.resident, rows.resident, slots.resident},
      [&](const AppendArguments& a) { append(problem.cache(), a.k, a.v, a.slots); },
      {{"k must be [tokens, 2, 64]", [](auto& a) { a.k.shape[2] = 32; }},
       {"v must be bfloat16, float16 or float32", [](auto& a) { a.v.dtype = DType::i32; }},
       {"but v is float16", [](auto& a) { a.v.dtype = DType::f16; }},
       {"slots must be int64[3]", [](auto& a) { a.slots.dtype = DType::i32; }},
       {"slots must be int64[3]", [](auto& a) { a.slots.shape[0] = 2; }},
       {"slots has no data", [](auto& a) { a.slots.data = nullptr; }}});
  driver().synchronize({});
}

}  // namespace
}  // namespace octavo::attention::test
