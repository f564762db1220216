#pragma once

// A batch's arrays as the planner reads and checks them. Plain code for host and device.

#include <algorithm>
#include <cstdint>

#include "attention/mask.h"
#include "core/integer.h"

namespace octavo::attention {

/// Leaves kernels room to step past the last key or row in 32-bit arithmetic.
constexpr int max_length = 1 << 30;

/// What is wrong with one request of a batch.
struct Fault {
  enum class Kind : std::uint8_t {
    none,
    first_offset,    ///< the query offsets start at `value`
    falling_offset,  ///< they fall from `bound` to `value`
    query_tokens,    ///< they reach `value`, past `bound`
    table_row,       ///< the row is `value`, in a table of `bound`
    page_offsets,    ///< they run from `value` to `bound`: backwards, or out of the list
    kv_offsets,      ///< likewise, for ragged K and V
    kv_length,       ///< it is `value`
    page_room,       ///< `value` keys do not fit `bound` pages
    row_room,        ///< or `bound` rows of ragged K and V
    mask_columns,    ///< `value` are needed, and there are `bound`
    page_id,         ///< it is `value`, in a cache of `bound` pages
    common_pages,    ///< there are said to be `value`, but only `bound` are
  };

  Kind kind = Kind::none;
  int request = 0;
  std::int64_t value = 0;
  std::int64_t bound = 0;

  OCTAVO_HOST_DEVICE explicit operator bool() const { return kind != Kind::none; }
};

struct BatchView {
  enum class Form : std::uint8_t {
    table,   ///< a request has a row of `page_ids`
    list,    ///< it has the `page_ids` between two `offsets`
    ragged,  ///< it has the rows between two `offsets`: one page, whose id is the first of those
  };

  /// The entries [begin, end) of a request's page ids.
  struct Columns {
    int begin = 0;
    int end = 0;
  };

  Form form = Form::list;
  int requests = 0;
  const std::int32_t* query_offsets = nullptr;
  const std::int32_t* kv_lengths = nullptr;  ///< may be null if ragged
  const std::int32_t* page_ids = nullptr;
  const std::int32_t* offsets = nullptr;
  const std::int32_t* table_rows = nullptr;    ///< if null, request i has row i
  const std::int32_t* common_pages = nullptr;  ///< may be null
  bool must_share = false;                     ///< those pages, whether that pays or not
  std::int64_t row_stride = 0;
  std::int64_t columns = 0;  ///< of a table
  std::int64_t extent = 0;   ///< a table's rows, a list's length, or the rows of ragged K and V

  Mask mask = {};
  Divisor page_size = Divisor();
  std::int64_t num_pages = 0;
  int query_tokens = 0;           ///< the most that the offsets may reach
  int tree_columns = max_length;  ///< the longest query that a custom mask has columns for
  int key_columns = max_length;   ///< and the most keys

  OCTAVO_HOST_DEVICE int tokens_of(int request) const {
    return query_offsets[request + 1] - query_offsets[request];
  }

  OCTAVO_HOST_DEVICE int keys_of(int request) const {
    return kv_lengths != nullptr ? kv_lengths[request] : offsets[request + 1] - offsets[request];
  }

  OCTAVO_HOST_DEVICE const std::int32_t* pages_of(int request) const {
    if (form == Form::ragged) return offsets + request;
    return page_ids + (form == Form::list ? offsets[request] : row_of(request) * row_stride);
  }

  /// Checks all but the page ids. The other functions are only for a request that passes.
  OCTAVO_HOST_DEVICE Fault check_lengths(int request) const {
    using Kind = Fault::Kind;
    const int begin = query_offsets[request];
    const int end = query_offsets[request + 1];
    if (begin < 0 || (request == 0 && begin > 0)) return {Kind::first_offset, request, begin};
    if (end < begin) return {Kind::falling_offset, request, end, begin};
    if (end > query_tokens) return {Kind::query_tokens, request, end, query_tokens};
    if (end == begin) return {};
    if (common_pages != nullptr && common_pages[request] < 0) {
      return {Kind::common_pages, request, common_pages[request], 0};
    }
    if (const Fault fault = check_place(request)) return fault;

    const int keys = keys_of(request);
    if (keys < 0 || keys > max_length) return {Kind::kv_length, request, keys};
    const std::int64_t room =
        form == Form::table ? columns : offsets[request + 1] - offsets[request];
    if (form == Form::ragged && keys > room) return {Kind::row_room, request, keys, room};
    if (form != Form::ragged && pages_for(keys) > room) {
      return {Kind::page_room, request, keys, room};
    }
    if (end - begin > tree_columns) return {Kind::mask_columns, request, end - begin, tree_columns};
    if (keys > key_columns) return {Kind::mask_columns, request, keys, key_columns};
    return {};
  }

  /// The page ids that hold a key which one of the request's tokens sees.
  OCTAVO_HOST_DEVICE Columns columns_in_use(int request) const {
    const int tokens = tokens_of(request);
    if (tokens == 0 || form == Form::ragged) return {};
    const int keys = keys_of(request);
    return {page_size.quotient(mask.visible(keys - tokens, keys).begin), pages_for(keys)};
  }

  /// The keys that any request is said to have in common with the one before it, and that lie
  /// before the query tokens of both. None if those go past the batch's first `most_tokens`.
  OCTAVO_HOST_DEVICE int common_keys(int request, int most_tokens = max_length) const {
    if (common_pages == nullptr || request == 0 || common_pages[request] <= 0) return 0;
    if (query_offsets[request + 1] > most_tokens) return 0;
    std::int64_t keys = std::int64_t{common_pages[request]} * page_size.value();
    for (int i = request - 1; i <= request; ++i) {
      if (check_lengths(i) || tokens_of(i) == 0) return 0;
      keys = std::min<std::int64_t>(keys, std::max(keys_of(i) - tokens_of(i), 0));
    }
    return static_cast<int>(keys);
  }
  OCTAVO_HOST_DEVICE int common_columns(int request) const {
    return pages_for(common_keys(request));
  }

  OCTAVO_HOST_DEVICE bool is_page(std::int32_t id) const { return id >= 0 && id < num_pages; }

  /// The request's first fault, page ids included.
  OCTAVO_HOST_DEVICE Fault check(int request) const {
    if (const Fault fault = check_lengths(request)) return fault;
    const Columns used = columns_in_use(request);
    for (int column = used.begin; column < used.end; ++column) {
      const std::int32_t id = pages_of(request)[column];
      if (!is_page(id)) return {Fault::Kind::page_id, request, id, num_pages};
    }
    for (int column = 0, end = common_columns(request); column < end; ++column) {
      if (pages_of(request)[column] == pages_of(request - 1)[column]) continue;
      return {Fault::Kind::common_pages, request, common_pages[request], column};
    }
    return {};
  }

 private:
  OCTAVO_HOST_DEVICE int row_of(int request) const {
    return table_rows != nullptr ? table_rows[request] : request;
  }

  OCTAVO_HOST_DEVICE int pages_for(int keys) const {
    return keys == 0 ? 0 : page_size.quotient(keys - 1) + 1;
  }

  OCTAVO_HOST_DEVICE Fault check_place(int request) const {
    if (form == Form::table) {
      const int row = row_of(request);
      if (row < 0 || row >= extent) return {Fault::Kind::table_row, request, row, extent};
      return {};
    }
    const int begin = offsets[request];
    const int end = offsets[request + 1];
    if (begin >= 0 && begin <= end && end <= extent) return {};
    return {form == Form::list ? Fault::Kind::page_offsets : Fault::Kind::kv_offsets, request,
            begin, end};
  }
};

}  // namespace octavo::attention
