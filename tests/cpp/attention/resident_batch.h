#pragma once

// A `Problem`'s batch in its device's memory, with a bad id wherever a kernel must not look.

#include <cstdint>
#include <vector>

#include "attention/problem.h"

namespace octavo::attention::test {

/// How the pages are given. Ragged K and V have offsets instead, whatever the form.
enum class Form : std::uint8_t {
  list,
  table,
  seats,  ///< a table whose rows are in reverse, with an unused one after each
};

class ResidentBatch {
 public:
  ResidentBatch(const device::Driver& driver, const Case& c, const Problem& problem, Form form);

  DeviceBatch batch() const;
  /// After a change to the `host` of any of the arrays.
  void upload() const;
  /// One of a request's page ids, on the host.
  std::int32_t& page_id(int request, int column) const;

  Mirror query_offsets;
  Mirror kv_lengths;
  Mirror offsets;  ///< of pages, or of ragged rows
  Mirror table_rows;
  Mirror page_ids;
  Mirror common_pages;  ///< all that neighbours have in common; given if the case is a cascade

 private:
  Form form_;
  bool is_ragged_;
  bool has_lengths_;
  bool is_cascade_;
  std::int64_t num_pages_;
  int mask_columns_;
};

}  // namespace octavo::attention::test
