#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/work_list.h"
#include "device/cuda/pages.h"

namespace octavo::attention::cuda {

using namespace device::cuda;

/// A [tokens, heads, ...] tensor as a kernel sees it.
struct Rows {
  void* data = nullptr;
  std::int64_t token_stride = 0;  ///< in elements
  std::int64_t head_stride = 0;

  static Rows of(const TensorView& view) { return {view.data, view.strides[0], view.strides[1]}; }

  OCTAVO_HOST_DEVICE std::int64_t offset(int token, int head) const {
    return token * token_stride + head * head_stride;
  }
};

struct Results {
  Rows out = {};
  Rows lse = {};  ///< its data may be null

  struct Row {
    std::uint16_t* out;
    float* lse;  ///< may be null
  };

  OCTAVO_HOST_DEVICE Row row(int token, int head) const {
    return {
        static_cast<std::uint16_t*>(out.data) + out.offset(token, head),
        lse.data == nullptr ? nullptr : static_cast<float*>(lse.data) + lse.offset(token, head)};
  }
};

/// Where the levels of a cascade's rows wait for each other.
struct Levels {
  Results results = {};  ///< level i of token t stands as token i × tokens + t
  int tokens = 0;
  unsigned* arrivals = nullptr;  ///< laid out as one level of the LSE. 0 at rest

  OCTAVO_HOST_DEVICE Results::Row row(int level, int token, int head) const {
    return results.row(level * tokens + token, head);
  }
};

/// The most rows of a tile in a narrow queue: see sm90/medium_tile.cuh.
constexpr int medium_rows = 32;

/// The most warpgroups that deliver the rows of one tile.
constexpr int max_tile_parts = 2;

/// Where the splits of one kind of tile meet. Each array is indexed by [partial][team member]
/// first.
struct Partials {
  float* values = nullptr;       ///< then [rows][padded head size]
  float* log_sums = nullptr;     ///< then [rows]
  unsigned* arrivals = nullptr;  ///< then [warpgroups]; a tile uses its first partial's. 0 at rest
  int rows = 0;
};

/// Whether a kernel reads `ScoreOptions`, and takes segments. Their
/// code alone would cost plain attention up to 7%.
enum class Scoring : std::uint8_t { plain, general };

struct ScoreOptions {
  float soft_cap = 0;
  const float* alibi_slopes = nullptr;  ///< [heads], or null
  MaskTable table = {};
  Rows sinks = {};  ///< the same for every token; its data may be null
};

/// How many stages of each tile's ring lie within a launch's shared memory.
struct Stages {
  int narrow = 0;  ///< a power of two
  int wide = 0;    ///< 1, or the whole ring. Only the `mma.sync` kernel reads it
};

/// The one argument of an attention kernel.
struct Params {
  const Piece* pieces = nullptr;
  int team_stride = 1;  ///< between the teams of neighbouring rows of the grid
  Rows q = {};
  Results results = {};
  DType dtype = DType::bf16;  ///< of out, and of q unless `fp8_queries`
  bool fp8_queries = false;
  int tokens = 0;  ///< in q and out; a graph may be replayed under a plan that has more
  Divisor group = Divisor();
  Mask mask = {};
  ScoreOptions scores = {};
  float softmax_scale = 0;
  Pages cache = {};
  bool has_segments = false;  ///< see segments.cuh
  Partials narrow = {};       ///< or with segments, of those that are splits
  Partials wide = {};
  Levels levels = {};
  Stages stages = {};
  int least_depth = 1;  ///< of a narrow tile, whatever its `Piece::depth`
};

}  // namespace octavo::attention::cuda
