// Every field of the C API reaches the C++ one, and every mistake comes back as a status.

#include <gmock/gmock.h>

#include <thread>

#include "attention/conformance.h"
#include "attention/resident_batch.h"
#include "octavo/octavo.h"

namespace octavo::attention::test {
namespace {

using testing::HasSubstr;

OCTAVO_CONFORMANCE_SUITE(CApi);

octavo_tensor to_c(const TensorView& view) {
  octavo_tensor tensor{view.data,
                       static_cast<int>(view.dtype),
                       {view.device.is_cuda(), view.device.index},
                       view.rank,
                       {},
                       {}};
  std::copy_n(view.shape.begin(), view.rank, tensor.shape);
  std::copy_n(view.strides.begin(), view.rank, tensor.strides);
  return tensor;
}

/// A `Problem` in the C API's structs.
struct Arguments {
  Arguments(const Case& c, const Problem& problem)
      : slopes(c.options().alibi_slopes), q(to_c(problem.q())), out(to_c(problem.out())) {
    const auto [k, v, k_scale, v_scale] = problem.cache();
    cache = {to_c(k),
             to_c(v),
             k_scale.value,
             v_scale.value,
             to_c(k_scale.per_head),
             to_c(v_scale.per_head)};
    const CacheSpec shape = problem.cache().spec();
    spec = {cache.k.device,  cache.k.dtype, shape.num_pages,
            shape.page_size, c.kv_heads,    c.head_dim};
    options.num_heads = c.heads;
    options.non_causal = !c.causal;
    options.window = c.window;
    options.soft_cap = c.soft_cap;
    options.alibi_slopes = c.alibi ? slopes.data() : nullptr;
    options.custom_mask = static_cast<int>(c.custom_mask);
    options.max_cascade_tokens = c.options().limits.max_cascade_tokens;
    const PageTable& table = problem.table();
    batch = {static_cast<int>(c.requests.size()),
             table.query_offsets.data(),
             table.kv_lengths.data(),
             table.page_offsets.data(),
             table.page_ids.data(),
             static_cast<int>(table.page_ids.size()),
             table.shared_pages};
    const RunOptions given = problem.run_options();
    run = {given.softmax_scale.value_or(0), to_c(given.lse), given.allow_padding, to_c(given.sinks),
           to_c(given.mask)};
  }

  /// The first status that is not OK. Ragged cases have pages of one token.
  octavo_status solve() const {
    octavo_attention* attention = nullptr;
    octavo_status status = octavo_attention_create(&spec, &options, &attention);
    if (status != OCTAVO_OK) return status;
    const octavo_ragged_batch ragged{batch.requests, batch.query_offsets, batch.page_offsets,
                                     nullptr};
    status = spec.page_size == 0 ? octavo_attention_plan_ragged(attention, &ragged, nullptr)
                                 : octavo_attention_plan(attention, &batch, nullptr);
    if (status == OCTAVO_OK)
      status = octavo_attention_run(attention, &q, &cache, &out, &run, nullptr);
    EXPECT_EQ(octavo_attention_kernels(attention) == std::string("reference"),
              options.reference_kernels);
    EXPECT_EQ(octavo_attention_workspace_bytes(attention) > 0, spec.device.cuda);
    octavo_attention_destroy(attention);
    return status;
  }

  std::vector<float> slopes;
  octavo_tensor q;
  octavo_tensor out;
  octavo_kv_cache cache = {};
  octavo_cache_spec spec = {};
  octavo_options options = {};
  octavo_batch batch = {};
  octavo_run_options run = {};
};

TEST_P(CApi, PlansOnTheDevice) {
  Case c{.requests = {{1, 70}, {20, 53}}, .custom_mask = CustomMask::tree};
  for (const auto& [form, layout] : {std::pair{Form::list, Layout::nhd},
                                     {Form::seats, Layout::nhd},
                                     {Form::list, Layout::ragged}}) {
    c.layout = layout;
    const Problem problem(driver(), c);
    const Arguments a(c, problem);
    const ResidentBatch resident(driver(), c, problem, form);
    const DeviceBatch given = resident.batch();
    octavo_device_batch batch{.query_offsets = to_c(given.query_offsets),
                              .kv_lengths = to_c(given.kv_lengths),
                              .page_ids = to_c(given.page_ids),
                              .page_offsets = to_c(given.page_offsets),
                              .table_rows = to_c(given.table_rows),
                              .kv_offsets = to_c(given.kv_offsets),
                              .common_pages = to_c(given.common_pages),
                              .num_pages = layout == Layout::ragged ? a.cache.k.shape[0] : 0,
                              .query_tokens = 0,
                              .mask_columns = given.mask_columns};
    octavo_attention* attention = nullptr;
    ASSERT_EQ(octavo_attention_create(&a.spec, &a.options, &attention), OCTAVO_OK);
    EXPECT_EQ(octavo_attention_plan_on_device(attention, &batch, nullptr), OCTAVO_OK);
    EXPECT_EQ(octavo_attention_run(attention, &a.q, &a.cache, &a.out, &a.run, nullptr), OCTAVO_OK);
    EXPECT_TRUE(is_close(c, problem.take_result(), reference_result(c)));
    EXPECT_EQ(octavo_attention_check(attention), OCTAVO_OK);

    batch.query_tokens = 20;
    EXPECT_EQ(octavo_attention_plan_on_device(attention, &batch, nullptr), OCTAVO_OK);
    driver().synchronize({});
    EXPECT_EQ(octavo_attention_check(attention), OCTAVO_INVALID_ARGUMENT);
    EXPECT_THAT(octavo_last_error(), HasSubstr("request 1 ends at query token 21"));
    octavo_attention_destroy(attention);
  }
}

TEST_P(CApi, OptionsReachTheKernels) {
  const std::vector<Request> requests = {{1, 70}, {20, 53}};
  for (const Case& c : {Case{.requests = requests,
                       .causal = false,
                       .window = 30,
                       .softmax_scale = 0.2F,
                       .k_scale = 0.5F,
                       .v_scale = 3,
                       .per_head_scales = true,
                       .layout = Layout::hnd,
                       .strided = true,
                       .padding_rows = 1},
                        Case{.requests = requests,
                        .soft_cap = 2,
                        .alibi = true,
                        .sinks = {1},
                        .custom_mask = CustomMask::tree},
                        Case{.requests = requests, .shared_pages = 2, .cascade = true},
                        Case{.requests = requests, .page_size = 1, .layout = Layout::ragged}}) {
    const Problem problem(driver(), c);
    Arguments arguments(c, problem);
    arguments.options.reference_kernels = GetParam() == "reference";
    ASSERT_EQ(arguments.solve(), OCTAVO_OK) << octavo_last_error();
    const octavo_state state{arguments.out, arguments.run.lse};
    if (c.padding_rows == 0) {
      ASSERT_EQ(octavo_merge(&state, 1, &state, nullptr), OCTAVO_OK) << octavo_last_error();
    }
    EXPECT_TRUE(is_close(c, problem.take_result(), reference_result(c)));
  }
}

TEST(CApiErrors, ComeBackAsAStatusAndAMessage) {
  const Case c{.requests = {{1, 70}, {20, 33}}};
  const auto host = device::open(Device::cpu());
  const Problem problem(*host, c);
  const std::initializer_list<std::pair<const char*, void (*)(Arguments&)>> faults = {
      {"99 is no dtype", [](auto& a) { a.spec.dtype = 99; }},
      {"3 is no custom_mask", [](auto& a) { a.options.custom_mask = 3; }},
      {"max_requests is 1", [](auto& a) { a.options.max_requests = 1; }},
      {"max_query_tokens is 2", [](auto& a) { a.options.max_query_tokens = 2; }},
      {"max_page_ids is 3", [](auto& a) { a.options.max_page_ids = 3; }},
      {"there are -1 requests", [](auto& a) { a.batch.requests = -1; }},
      {"kv_lengths is NULL", [](auto& a) { a.batch.kv_lengths = nullptr; }},
      {"there are 7 page_ids", [](auto& a) { a.batch.num_page_ids = 7; }},
      {"rank is 5", [](auto& a) { a.q.rank = 5; }},
      {"has the size -1", [](auto& a) { a.out.shape[0] = -1; }}};
  for (const auto& [message, spoil] : faults) {
    Arguments arguments(c, problem);
    spoil(arguments);
    EXPECT_EQ(arguments.solve(), OCTAVO_INVALID_ARGUMENT) << message;
    EXPECT_THAT(octavo_last_error(), HasSubstr(message));
  }

  Arguments arguments(c, problem);
  arguments.spec.device = {true, 999};
  EXPECT_EQ(arguments.solve(), OCTAVO_DEVICE_ERROR);
  EXPECT_EQ(octavo_attention_plan(nullptr, &arguments.batch, nullptr), OCTAVO_INVALID_ARGUMENT);
  std::thread([] { EXPECT_STREQ(octavo_last_error(), ""); }).join();
  EXPECT_STREQ(octavo_last_error(), "octavo: attention is NULL");
}

}  // namespace
}  // namespace octavo::attention::test
