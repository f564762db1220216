#pragma once

// An attention call to test with: a `Case` says what to compute, and a `Problem` lays it out in a
// device's memory, on shuffled pages and with NaN wherever a kernel must not read or write.

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "device/tensor.h"
#include "octavo/attention.h"

namespace octavo::attention::test {

struct Request {
  int queries = 0;
  int keys = 0;
};

/// One element of Q, K or V. `token` counts within the request's queries or keys.
struct Element {
  int request;
  int token;
  int head;
  int channel;
};

/// Gives each element as it is stored, before any scale. Called from several threads.
using Fill = std::function<float(const Element&)>;

Fill normal(std::uint64_t seed);
Fill constant(float value);

/// Whether a request's query token sees a column of the custom mask.
using Shows = std::function<bool(int request, int token, int column)>;

/// Two in three, at random.
bool most_keys(int request, int token, int column);

enum class Layout : std::uint8_t {
  nhd,
  hnd,
  interleaved,  ///< each slot holds its keys, then its values
  paired,       ///< each key is followed by its value, as in vLLM
  ragged,       ///< as `interleaved`, without pages, and with unused rows after each request
};

struct Case {
  std::vector<Request> requests = {};
  int heads = 4;
  int kv_heads = 2;
  int head_dim = 64;
  DType query = DType::bf16;
  DType cache = DType::e4m3;

  bool causal = true;
  int window = 0;
  float soft_cap = 0;
  bool alibi = false;
  std::vector<float> sinks = {};  ///< the heads take these in turn
  CustomMask custom_mask = CustomMask::none;
  Shows shows = most_keys;
  int shared_pages = 0;  ///< every request starts with request 0's first ones
  bool cascade = false;  ///< whether the plan is told of them
  bool allow_splits = true;
  Math math = Math::exact;
  bool batch_invariant = false;
  std::optional<float> softmax_scale = {};
  float k_scale = 1;
  float v_scale = 1;
  bool per_head_scales = false;

  int page_size = 16;
  int min_pages = 0;  ///< lets different cases share one `CacheSpec`
  Layout layout = Layout::nhd;
  bool strided = false;  ///< Q is a slice of fused QKV; the output and the LSE are head-major
  int padding_rows = 0;

  Fill q = normal(1);
  Fill k = normal(2);
  Fill v = normal(3);

  int tokens() const;
  DType output() const { return query == DType::e4m3 ? DType::bf16 : query; }
  Options options() const;
};

/// The arrays that a `Batch` points into.
struct PageTable {
  std::vector<std::int32_t> query_offsets = {0};
  std::vector<std::int32_t> kv_lengths = {};
  std::vector<std::int32_t> page_offsets = {0};
  std::vector<std::int32_t> page_ids = {};
  int shared_pages = 0;

  Batch batch() const { return {query_offsets, kv_lengths, page_offsets, page_ids, shared_pages}; }
  /// Only the requests [first, first + count). Its page offsets need not start at 0.
  PageTable subset(int first, int count) const;
};

/// What a run wrote, padding rows included.
struct Result {
  std::vector<float> out;  ///< [rows, heads, head_dim]
  std::vector<float> lse;  ///< [rows, heads]
};

/// A dense tensor with a copy on the host. Every byte starts as 0xff: NaN in every format.
class Mirror {
 public:
  Mirror(const device::Driver& driver, DType dtype, std::initializer_list<std::int64_t> shape);

  void upload() const;
  void download() const;

  device::Tensor host;
  device::Tensor resident;  ///< the same memory as `host` on the CPU

 private:
  const device::Driver* driver_;
};

/// K and V of a [2, pages, slots, kv_heads, head_dim] pool whose memory is ordered by `layout`.
KvCache cache_in(const TensorView& pool, Layout layout);
Mirror make_pool(const device::Driver& driver, const CacheSpec& spec, Layout layout);

/// Rounds `fill` into the contiguous host `row`, whose channels it runs through.
void fill_row(const TensorView& row, const Fill& fill, Element element);

class Problem {
 public:
  Problem(const device::Driver& driver, Case description);

  const PageTable& table() const { return table_; }
  KvCache cache() const;
  TensorView q() const;
  TensorView out() const;
  RunOptions run_options() const;

  Plan plan(Attention& attention) const;
  void run(Attention& attention, Stream stream = {}) const;
  /// Waits for `stream`, reads the output and the LSE, and fills them with NaN again.
  Result take_result(Stream stream = {}) const;

  /// Overwrites the stored value of one key, for every KV head, with raw bytes.
  void store_value(int request, int key, const void* bytes) const;

 private:
  /// [kv_heads, head_dim] of `stored`, which is K or V.
  TensorView slot_of(const TensorView& stored, int request, int key) const;
  void fill_cache() const;
  void fill_queries() const;
  void fill_sinks_and_mask() const;

  const device::Driver* driver_;
  Case case_;
  int num_pages_;
  PageTable table_;
  Mirror pool_;
  Mirror scales_;   ///< [kv_heads, 2]: K's beside V's, so that neither is contiguous
  Mirror queries_;  ///< [rows, heads or more, head_dim]
  Mirror out_;
  Mirror lse_;
  Mirror sinks_;  ///< [heads, 2], of which one column is used
  Mirror mask_;
};

}  // namespace octavo::attention::test
