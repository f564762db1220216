#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "octavo/error.h"
#include "octavo/kv_cache.h"
#include "octavo/tensor.h"

namespace octavo::attention {

/// Quantises new keys and values into the cache: divides by the scale, rounds to nearest even and
/// saturates.
///
/// `k` and `v` are [tokens, kv_heads, head_dim] in BF16, FP16 or FP32. `slots` is int64 [tokens],
/// each `page × page_size + slot`, or a row of ragged K and V; a negative one is skipped. All are
/// on the cache's device. A slot past the cache's end is an error on the CPU; a GPU cannot report
/// it without a wait, and skips it.
void append(const KvCache& cache, const TensorView& k, const TensorView& v, const TensorView& slots,
            Stream stream = {});

/// Attention over one share of the keys, as `Attention::run` writes it.
struct State {
  TensorView out = {};  ///< [tokens, heads, head_dim] in BF16 or FP16 (or FP32, on the CPU)
  TensorView lse = {};  ///< float32 [tokens, heads]: the natural log-sum-exp
};

constexpr int max_merged_states = 32;

/// Combines the states of disjoint shares of the keys into the state of them all. `merged` may be
/// one of the parts, and its `lse` may be absent. Where a part's LSE is -inf, its `out` is not
/// read.
void merge(std::span<const State> parts, const State& merged, Stream stream = {});

/// A batch over a paged cache, in host memory. A decode is a request with one query token.
struct Batch {
  /// [requests + 1], from 0: request i owns the query rows [query_offsets[i], query_offsets[i+1]).
  std::span<const std::int32_t> query_offsets;
  /// [requests]: the tokens that each request has in the cache, its query tokens included.
  std::span<const std::int32_t> kv_lengths;
  /// [requests + 1]: request i's pages are page_ids[page_offsets[i]] to
  /// page_ids[page_offsets[i+1]].
  std::span<const std::int32_t> page_offsets;
  std::span<const std::int32_t> page_ids;
  /// Cascade: every request starts with the same this many pages, full and before its query
  /// tokens, and a GPU reads them once for the whole batch. Needs `Limits::max_cascade_tokens`.
  int shared_pages = 0;
};

/// A batch over ragged K and V, in host memory.
struct RaggedBatch {
  std::span<const std::int32_t> query_offsets;  ///< as in `Batch`
  /// [requests + 1]: request i owns the rows [kv_offsets[i], kv_offsets[i+1]) of K and V.
  std::span<const std::int32_t> kv_offsets;
  /// Optional, [requests]: only this many of a request's rows, from its first, are its keys.
  std::span<const std::int32_t> kv_lengths = {};

  std::int32_t keys_of(std::size_t request) const {
    return kv_lengths.empty() ? kv_offsets[request + 1] - kv_offsets[request] : kv_lengths[request];
  }
};

/// A batch whose arrays are on the cache's device. Each is int32, and contiguous in its last axis.
/// A request without query tokens is padding: its length and its pages are not read.
struct DeviceBatch {
  TensorView query_offsets = {};  ///< [requests + 1], as in `Batch`
  TensorView kv_lengths = {};     ///< [requests], as in `Batch`; optional for ragged K and V
  /// A padded table [rows, columns], or a list with `page_offsets`. Runs read it in place. Entries
  /// past a request's last key, or wholly behind its window, are never read.
  TensorView page_ids = {};
  TensorView page_offsets = {};  ///< [requests + 1], as in `Batch`
  TensorView table_rows = {};    ///< optional, [requests]: each request's row of a padded table
  TensorView kv_offsets = {};    ///< for ragged K and V, in place of pages: as in `RaggedBatch`
  /// Cascade: optional, [requests]. A request's first so many pages are also the first of the
  /// request before it. A GPU reads them once for such neighbours, where that pays. Needs
  /// `Limits::max_cascade_tokens`.
  TensorView common_pages = {};

  // The least that the tensors of each run will hold. The device checks the batch against these,
  // and `run` checks its tensors.
  /// Pages, or rows of ragged K and V. Needed if the `CacheSpec` leaves them open.
  std::optional<std::int64_t> num_pages = {};
  /// Rows of q. If unset, a GPU leaves out the query tokens that q does not have.
  std::optional<int> query_tokens = {};
  int mask_columns = 0;  ///< of `RunOptions::mask`
};

/// The largest batch that `plan` accepts. These fix the workspace's size.
struct Limits {
  int max_requests = 4096;
  int max_query_tokens = 1 << 17;
  int max_page_ids = 1 << 20;  ///< summed over a host batch's requests
  /// The query tokens of a batch that has `shared_pages`. With `common_pages`, requests past
  /// this many tokens share nothing.
  int max_cascade_tokens = 0;
};

enum class Kernels : std::uint8_t {
  automatic,  ///< the fastest for the cache's device
  reference,  ///< plain double-precision loops on the CPU, to test against
};

enum class Math : std::uint8_t {
  exact,  ///< adds no error worth the name to the cache's own
  fast,   ///< may multiply prompt chunks in FP8; the plan says whether it does
};

/// What the columns of `RunOptions::mask` stand for.
enum class CustomMask : std::uint8_t {
  none,
  tree,  ///< column j is the request's query token j; the keys before those are not masked
  full,  ///< column j is the request's key j
};

/// Query token j of q, in a request with kv keys, stands at position kv - q + j. A key's score is
/// `softmax_scale × q·k`, then capped, then biased.
struct Options {
  int num_heads = 0;   ///< query heads: a multiple of the cache's KV heads
  bool causal = true;  ///< a token sees no key past its position
  int window = 0;      ///< if positive, a token sees no key at or before `position - window`
  float soft_cap = 0;  ///< if positive, a score s becomes `soft_cap × tanh(s / soft_cap)`
  /// ALiBi: none, or one for each query head. A score falls by `slope × |position - key|`.
  std::vector<float> alibi_slopes = {};
  CustomMask custom_mask = CustomMask::none;  ///< hides keys beside `causal` and `window`
  bool allow_splits = true;  ///< a GPU may share one tile's keys among several thread blocks
  Math math = Math::exact;
  Kernels kernels = Kernels::automatic;
  Limits limits = {};
  /// A token's result has the same bits in any batch and any chunk, on a GPU as it always has on
  /// the CPU. A GPU then splits keys only at fixed places, and runs no cascade. It excludes
  /// `Math::fast`.
  bool batch_invariant = false;
};

/// What `Attention::plan` decided. Tiles and splits are counted over all KV heads.
struct Plan {
  std::string kernels;
  int requests = 0;
  int query_tokens = 0;
  std::int64_t narrow_tiles = 0;  ///< few rows: bound by memory
  std::int64_t wide_tiles = 0;    ///< many rows: bound by arithmetic
  std::int64_t splits = 0;        ///< partial results that are merged
  int workers = 0;                ///< threads or thread blocks that have work
};

std::ostream& operator<<(std::ostream& out, const Plan& plan);

struct RunOptions {
  std::optional<float> softmax_scale = {};  ///< positive; 1 / sqrt(head_dim) if unset
  TensorView lse = {};  ///< optional output: float32 [tokens, heads], the natural log-sum-exp
  /// Accepts more rows than the plan has tokens, as the buffers of a CUDA graph do. Rows past the
  /// plan's are neither read nor written.
  bool allow_padding = false;
  /// Optional: float32 [heads]. Each row's softmax and LSE count in its head's sink, as the final
  /// score of one more key whose value is 0.
  TensorView sinks = {};
  /// With `Options::custom_mask`: bool [tokens, columns] on the cache's device, true where the
  /// token may see the column's key. Keys that it hides must still hold finite numbers.
  TensorView mask = {};
};

class Backend;

/// Attention over a paged cache for any mix of prompt chunks and decodes: plan once a step, then
/// run once a layer. An instance serves one thread and one stream at a time.
class Attention {
 public:
  /// Allocates the workspace; nothing is allocated on the device after this.
  Attention(const CacheSpec& spec, const Options& options);
  Attention(Attention&&) noexcept;
  Attention& operator=(Attention&&) noexcept;
  ~Attention();

  /// Validates the batch and balances its work. The batch is copied, in stream order: runs queued
  /// earlier keep their plan, and later ones follow this one, replays of a captured `run` included.
  /// If the batch is refused, the previous plan stays.
  Plan plan(const Batch& batch, Stream stream = {});
  /// The same for ragged K and V.
  Plan plan_ragged(const RaggedBatch& batch, Stream stream = {});

  /// Queues a kernel that makes the same plan from a batch on the device. Never waits, and may be
  /// captured in a CUDA graph. Runs accept padding rows, and read `page_ids` or `kv_offsets` in
  /// place: keep the entries in use unchanged until the last of them. If the device finds the
  /// batch malformed, runs read and write nothing until the next plan, and `check` reports it.
  void plan_on_device(const DeviceBatch& batch, Stream stream = {});
  /// Throws `InvalidArgument` for the first malformed batch that the device has found since the
  /// last call. Never waits: synchronise the stream first, to hear of every plan queued so far.
  void check();

  /// out = softmax(scale × q Kᵀ) V. `q` and `out` are [tokens, heads, head_dim], both BF16 or both
  /// FP16 (or FP32, on the CPU); `q` may also be e4m3. A row that sees no key gives 0 and an LSE of
  /// -inf. Never waits for the device, and may be captured in a CUDA graph.
  void run(const TensorView& q, const KvCache& cache, const TensorView& out,
           const RunOptions& options = {}, Stream stream = {});

  /// The kernels that run, such as "cpu avx2".
  std::string kernels() const;
  /// The GPU memory that this instance holds; 0 on the CPU.
  std::size_t workspace_bytes() const;

 private:
  /// What the plan needs of the tensors that it runs on.
  struct Needs {
    int tokens = 0;
    std::int64_t pages = 0;  ///< or rows of ragged K and V
    int mask_columns = 0;
    bool allows_padding = false;
  };

  Plan adopt(const Batch& batch, std::int64_t pages, Stream stream);
  void require_captured_runs_have(std::int64_t pages) const;

  CacheSpec spec_;
  Options options_;
  std::optional<Needs> needs_;
  /// If the spec leaves the pages open: the fewest that a captured `run` has.
  std::optional<std::int64_t> captured_pages_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace octavo::attention
