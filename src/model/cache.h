#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/packer.h"
#include "device/tensor.h"
#include "model/cache_layout.h"
#include "model/counters.h"
#include "octavo/attention.h"

namespace octavo::model {

/// What attention must know of a step's requests, as in `attention::DeviceBatch`.
struct PagedBatch {
  TensorView query_offsets = {};
  TensorView kv_lengths = {};
  TensorView table_rows = {};    ///< optional
  TensorView common_pages = {};  ///< optional: of the group that keeps every token
  TensorView tables = {};        ///< [groups of pages, rows, columns]
};

/// What recurrent layers must know of a step's requests. All are int32, on the device. There may be
/// more entries than requests: the rest have a count of 0, and must touch nothing.
struct StateInputs {
  /// In `reads`, for a request that starts in this step: its state is all zeros.
  static constexpr std::int32_t none = -1;

  /// Out of one int32 [2 + 2 × parts, requests], which holds the first four in this order.
  static StateInputs of(const TensorView& packed);

  TensorView first_rows = {};  ///< [requests]: where its tokens start among the step's
  TensorView counts = {};      ///< [requests]: its tokens
  TensorView reads = {};       ///< [parts, requests]: the block with its state before those tokens
  TensorView writes = {};      ///< [parts, requests]: the block for its state after them
  // Optional, [requests], as in `ops::DeltaRequests`.
  TensorView drafts = {};
  TensorView accepted = {};
};

/// One recurrent layer's states in a step.
///
/// A request's two blocks are often the same. Where they differ, the one read must stay as it is,
/// and all of the other must be written: it starts with any bytes. Several requests may read one
/// block, but no other request reads or writes the block that one writes.
struct LayerStates {
  /// float32 [blocks, `StateNeed::bytes` / 4, rounded up]. Rows start on multiples of 256 bytes,
  /// and are not adjacent: their offsets need 64 bits.
  TensorView blocks = {};
  // As in `StateInputs`, and all [requests].
  TensorView first_rows = {};
  TensorView counts = {};
  TensorView reads = {};
  TensorView writes = {};
};

struct CacheOptions {
  std::vector<CacheFormat> formats = {};  ///< [layers]
  std::int64_t num_frames = 0;
  attention::Math math = attention::Math::exact;
  int max_requests = 1;        ///< in a step
  int max_tokens = 1;          ///< likewise
  int max_sharing_tokens = 0;  ///< of those, the first ones, whose common pages are read once
  bool batch_invariant = false;
};

/// One shard's keys, values and states for every layer, and the attention over them. A page id
/// names the same page in each layer of a group. The memory starts uninitialised and untouched.
class Cache {
 public:
  Cache(const std::vector<CacheNeed>& needs, const CacheLayout& layout, const CacheOptions& options,
        const device::Driver& driver);

  /// Queues the plan of a step of at most so many tokens, once for each kind of layer among
  /// `layers`.
  void plan(const PagedBatch& batch, int tokens, Range layers, Stream stream);
  /// Throws if the device has found a batch malformed. It does not wait for the device.
  void check_plans();
  /// `q` and `out` are [tokens, heads, head_dim]. Rows past the plan's are padding. `sinks` are
  /// optional, and as in `attention::RunOptions`.
  void attend(int layer, const TensorView& q, const TensorView& out, const TensorView& sinks,
              Stream stream);

  // For a layer with a `KvNeed`.
  const KvCache& layer(int index) const { return layers_[index].view; }
  /// The layer's own, out of a step's `slots` [groups of pages, tokens].
  TensorView slots(int layer, const TensorView& slots) const {
    return slots.select(0, layers_[layer].group);
  }
  bool mixes_keys(int layer) const { return layers_[layer].mixes_keys; }
  /// As `ops::RopeAppend` takes it. It is absent where an earlier rank counts the same heads.
  TensorView saturated(int layer) const { return layers_[layer].saturated; }

  /// For a layer with a `StateNeed`.
  LayerStates states(int layer, const StateInputs& inputs) const;

  /// For each layer, the elements of K and of V that were too large for its format.
  const Counters& saturation() const { return saturation_; }
  /// Where the frames lie.
  std::vector<device::Plane> planes() const;
  /// Of all frames.
  std::size_t bytes() const;
  std::size_t workspace_bytes() const;
  /// Layers of different formats may run different kernels; each is named once.
  std::string kernels() const;

 private:
  struct Layer {
    int group = 0;  ///< as in `CacheLayout::Place`
    TensorView states = {};
    device::Tensor scales = {};  ///< [K and V, kv_heads]
    KvCache view = {};
    bool mixes_keys = false;
    TensorView saturated = {};
    std::optional<float> softmax_scale = {};
    std::size_t plan = 0;  ///< index into `plans_`
  };

  struct Plan {
    attention::Attention attention;
    int group;
    bool shares;  ///< common pages
  };

  Counters saturation_;
  std::vector<device::Tensor> planes_;  ///< bytes [frames, the plane's share of one]
  std::vector<Layer> layers_;
  std::vector<Plan> plans_;
};

}  // namespace octavo::model
