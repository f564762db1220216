// Plans from a batch on the device. Every case that goes through `solve` takes that way too.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/conformance.h"
#include "attention/resident_batch.h"

namespace octavo::attention::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

OCTAVO_CONFORMANCE_SUITE(DevicePlan);
OCTAVO_CONFORMANCE_SUITE(SanitizeDevicePlan);

constexpr std::int32_t huge = std::numeric_limits<std::int32_t>::max();

std::int32_t& at(const Mirror& array, int index) { return array.host.as<std::int32_t>()[index]; }

bool is_untouched(const Result& result) {
  const auto is_nan = [](float value) { return std::isnan(value); };
  return std::ranges::all_of(result.out, is_nan) && std::ranges::all_of(result.lse, is_nan);
}

struct Damage {
  const char* message;
  void (*apply)(const ResidentBatch&);
  Form form = Form::table;
  Layout layout = Layout::nhd;
};

const std::vector<Damage> damages = {
    {"request 1 names page 53, but the cache has 53 pages", [](auto& b) { b.page_id(1, 43) = 53; }},
    {"request 2 names page -1", [](auto& b) { b.page_id(2, 0) = -1; }, Form::list},
    {"request 0 names page 2147483647", [](auto& b) { b.page_id(0, 1) = b.page_id(2, 1) = huge; },
     Form::seats},
    {"request 1 has a kv length of -5", [](auto& b) { at(b.kv_lengths, 1) = -5; }},
    {"request 2 has a kv length of 2147483647", [](auto& b) { at(b.kv_lengths, 2) = huge; }},
    {"request 1 has 705 keys, but its 44 pages hold only 704",
     [](auto& b) { at(b.kv_lengths, 1) = 705; }},
    {"request 0 has 33 keys, but its 2 pages hold only 32",
     [](auto& b) { at(b.kv_lengths, 0) = 33; }, Form::list},
    {"request 0 starts at query offset 1", [](auto& b) { at(b.query_offsets, 0) = 1; }},
    {"request 1 has query_offsets that fall from 1 to -2147483647",
     [](auto& b) { at(b.query_offsets, 2) = -huge; }},
    {"request 2 ends at query token 2147483647", [](auto& b) { at(b.query_offsets, 3) = huge; }},
    {"request 1 names row 6, but the table has 6 rows", [](auto& b) { at(b.table_rows, 1) = 6; },
     Form::seats},
    {"request 2 names row -1", [](auto& b) { at(b.table_rows, 2) = -1; }, Form::seats},
    {"request 0 has page_offsets from -9 to 2", [](auto& b) { at(b.offsets, 0) = -9; }, Form::list},
    {"request 2 has page_offsets from 46 to 51", [](auto& b) { at(b.offsets, 3) = 51; },
     Form::list},
    {"request 2 has kv_offsets from 736 to 849", [](auto& b) { at(b.offsets, 3) = 849; },
     Form::list, Layout::ragged},
    {"request 0 has 33 keys, but kv_offsets give it 32 rows",
     [](auto& b) { at(b.kv_lengths, 0) = 33; }, Form::list, Layout::ragged}};

TEST_P(SanitizeDevicePlan, BadMetadataIsReportedAndNeverFollowed) {
  Case c{.requests = {{1, 17}, {2, 700}, {40, 50}}};
  const Result expected = reference_result(c);
  for (const Damage& damage : damages) {
    SCOPED_TRACE(damage.message);
    c.layout = damage.layout;
    const Problem problem(driver(), c);
    Attention attention = make_attention(problem.cache().spec(), c.options());
    const ResidentBatch good(driver(), c, problem, damage.form);
    const ResidentBatch bad(driver(), c, problem, damage.form);
    damage.apply(bad);
    bad.upload();

    attention.plan_on_device(good.batch());
    attention.plan_on_device(bad.batch());
    problem.run(attention);
    EXPECT_TRUE(is_untouched(problem.take_result()));

    attention.plan_on_device(good.batch());
    problem.run(attention);
    EXPECT_TRUE(is_close(c, problem.take_result(), expected));
    EXPECT_THAT([&] { attention.check(); },
                ThrowsMessage<InvalidArgument>(HasSubstr(damage.message)));
    EXPECT_NO_THROW(attention.check());
  }
}

// More requests than a GPU plans in one pass, and then more than fit its shared memory.
TEST_P(SanitizeDevicePlan, ManyRequests) {
  for (const int count : {1100, 7000}) {
    Case c = counting({.heads = 1, .kv_heads = 1, .head_dim = 16, .window = 40});
    for (int i = 0; i < count; ++i) c.requests.push_back({i % 97 == 0 ? 150 : i % 3, 1 + i % 70});
    const Problem problem(driver(), c);
    Options options = c.options();
    options.limits.max_requests = count;
    Attention attention = make_attention(problem.cache().spec(), options);
    const ResidentBatch resident(driver(), c, problem, Form::seats);
    attention.plan_on_device(resident.batch());
    problem.run(attention);
    EXPECT_TRUE(is_exact(c, problem.take_result(), counted_result(c), 0x1p-8F));
    EXPECT_NO_THROW(attention.check());
  }
}

TEST_P(DevicePlan, AGraphPlansAnewAtEachReplay) {
  const Case c{.requests = {{1, 5000}, {33, 33}, {1, 17}, {9, 3000}}};
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  const ResidentBatch resident(driver(), c, problem, Form::table);
  const auto stream = driver().make_stream();
  const device::Graph graph = driver().capture(*stream, [&] {
    attention.plan_on_device(resident.batch(), *stream);
    for (int layer = 0; layer < 3; ++layer) problem.run(attention, *stream);
  });
  for (const int requests : {4, 1, 0, 3, 4}) {
    SCOPED_TRACE(requests);
    for (int i = 0; i <= 4; ++i) {
      at(resident.query_offsets, i) = problem.table().query_offsets[std::min(i, requests)];
    }
    resident.upload();
    graph(*stream);
    Case part = c;
    part.requests.resize(requests);
    EXPECT_TRUE(is_close(part, problem.take_result(*stream), reference_result(part)));
  }
  resident.page_id(3, 100) = -1;
  resident.upload();
  graph(*stream);
  EXPECT_TRUE(is_untouched(problem.take_result(*stream)));
  EXPECT_THROW(attention.check(), InvalidArgument);
}

TEST_P(DevicePlan, BoundsHoldForTheBatchAndForEachRun) {
  const Case c{.requests = {{1, 17}, {5, 40}}, .custom_mask = CustomMask::tree};
  const Problem problem(driver(), c);
  Attention attention = make_attention(problem.cache().spec(), c.options());
  const ResidentBatch resident(driver(), c, problem, Form::table);
  const auto expect_error = [&](auto change, const char* message) {
    DeviceBatch batch = resident.batch();
    change(batch);
    const auto step = [&] {
      attention.plan_on_device(batch);
      problem.run(attention);
      problem.take_result();
      attention.check();
    };
    EXPECT_THAT(step, ThrowsMessage<InvalidArgument>(HasSubstr(message)));
  };
  expect_error([](auto& b) { b.query_tokens = 5; }, "request 1 ends at query token 6");
  expect_error([](auto& b) { b.query_tokens = 7; }, "q has 6 tokens");
  expect_error([](auto& b) { b.mask_columns = 4; }, "request 1 needs 5 columns of the mask");
  expect_error([](auto& b) { b.mask_columns = 6; }, "the plan needs 6 columns");
  expect_error([](auto& b) { b.num_pages = 1; }, "but the cache has 1 pages");
  expect_error([](auto& b) { b.num_pages = 99; }, "the plan needs 99 pages");
}

TEST_P(DevicePlan, RefusesWhatTheHostCanSee) {
  const Case c{.requests = {{1, 17}, {5, 40}}};
  const Problem problem(driver(), c);
  const ResidentBatch resident(driver(), c, problem, Form::seats);
  CacheSpec spec = problem.cache().spec();
  spec.num_pages = 0;
  Attention attention = make_attention(spec, c.options());
  const auto expect_refusal = [&](auto change, const char* message) {
    DeviceBatch batch = resident.batch();
    change(batch);
    EXPECT_THAT([&] { attention.plan_on_device(batch); },
                ThrowsMessage<InvalidArgument>(HasSubstr(message)));
  };
  expect_refusal([](auto& b) { b.num_pages = {}; }, "num_pages must give the pages");
  expect_refusal([](auto& b) { b.kv_lengths = {}; }, "kv_lengths are missing");
  expect_refusal([](auto& b) { b.kv_lengths.dtype = DType::i64; }, "must be int32 of rank 1");
  expect_refusal([](auto& b) { b.table_rows.device = Device::cuda(9); }, "on cuda:9");
  expect_refusal([](auto& b) { b.kv_lengths.shape[0] = 1; }, "2 requests need 2 kv_lengths");
  expect_refusal([](auto& b) { b.page_ids = b.page_ids.transpose(0, 1); }, "must be contiguous");
  expect_refusal([](auto& b) { b.kv_offsets = b.query_offsets; }, "the cache is paged");
  expect_refusal([](auto& b) { b.query_offsets.shape[0] = 5000; }, "max_requests is 4096");
  expect_refusal([](auto& b) { b.common_pages = b.kv_lengths; }, "max_cascade_tokens is 0");
}

}  // namespace
}  // namespace octavo::attention::test
