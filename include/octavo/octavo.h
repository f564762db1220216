/* Octavo's attention for C, and for any language that can call C.
 *
 * Each name mirrors one in <octavo/attention.h>, which says what it means. A struct's zero is its
 * default, so name only the fields that you need. The structs may grow before version 1.0: compile
 * against the header of the library that you load. */

#ifndef OCTAVO_OCTAVO_H
#define OCTAVO_OCTAVO_H

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OCTAVO_API __attribute__((visibility("default")))

typedef enum octavo_status {
  OCTAVO_OK = 0,
  OCTAVO_INVALID_ARGUMENT = 1, /* malformed or not supported; nothing was changed */
  OCTAVO_OUT_OF_MEMORY = 2,
  OCTAVO_DEVICE_ERROR = 3,
  OCTAVO_INTERNAL_ERROR = 4
} octavo_status;

/* Why this thread's last failed call failed. Valid until its next one. */
OCTAVO_API const char* octavo_last_error(void);

/* Such as "0.1.0". */
OCTAVO_API const char* octavo_version(void);

/* Values of a `dtype`. */
enum {
  OCTAVO_F32,
  OCTAVO_F16,
  OCTAVO_BF16,
  OCTAVO_E4M3,
  OCTAVO_E5M2,
  OCTAVO_I32,
  OCTAVO_I64,
  OCTAVO_BOOL
};

/* Values of `custom_mask`. */
enum { OCTAVO_MASK_NONE, OCTAVO_MASK_TREE, OCTAVO_MASK_FULL };

typedef struct octavo_device {
  bool cuda;     /* or else the CPU */
  int32_t index; /* of the GPU */
} octavo_device;

/* A window on memory that the caller owns. A rank of 0 stands for "absent". */
typedef struct octavo_tensor {
  void* data;
  int32_t dtype;
  octavo_device device;
  int32_t rank;
  int64_t shape[4];
  int64_t strides[4]; /* in elements; all 0 means dense and row-major, never a broadcast */
} octavo_tensor;

typedef struct octavo_kv_cache {
  /* [pages, slots, kv_heads, head_dim], or [tokens, kv_heads, head_dim] if ragged */
  octavo_tensor k;
  octavo_tensor v;
  float k_scale; /* 0 for 1 */
  float v_scale;
  octavo_tensor k_head_scales; /* optional further factors: float32 [kv_heads] */
  octavo_tensor v_head_scales;
} octavo_kv_cache;

typedef struct octavo_cache_spec {
  octavo_device device;
  int32_t dtype;
  int64_t num_pages; /* 0 leaves it open */
  int32_t page_size; /* 0 for ragged K and V */
  int32_t num_kv_heads;
  int32_t head_dim;
} octavo_cache_spec;

typedef struct octavo_options {
  int32_t num_heads;
  bool non_causal;
  int32_t window;
  float soft_cap;
  const float* alibi_slopes; /* NULL, or [num_heads] in host memory; copied */
  int32_t custom_mask;
  bool no_splits;
  bool fast_math;
  bool reference_kernels;
  int32_t max_requests; /* each limit is its default if 0 */
  int32_t max_query_tokens;
  int32_t max_page_ids;
  int32_t max_cascade_tokens;
} octavo_options;

/* In host memory; copied. */
typedef struct octavo_batch {
  int32_t requests;
  const int32_t* query_offsets; /* [requests + 1] */
  const int32_t* kv_lengths;    /* [requests] */
  const int32_t* page_offsets;  /* [requests + 1] */
  const int32_t* page_ids;      /* [num_page_ids] */
  int32_t num_page_ids;
  int32_t shared_pages;
} octavo_batch;

typedef struct octavo_ragged_batch {
  int32_t requests;
  const int32_t* query_offsets; /* [requests + 1] */
  const int32_t* kv_offsets;    /* [requests + 1] */
  const int32_t* kv_lengths;    /* NULL, or [requests] */
} octavo_ragged_batch;

/* On the cache's device. */
typedef struct octavo_device_batch {
  octavo_tensor query_offsets;
  octavo_tensor kv_lengths;
  octavo_tensor page_ids; /* a padded table, or a list with page_offsets; read in place */
  octavo_tensor page_offsets;
  octavo_tensor table_rows;
  octavo_tensor kv_offsets;
  octavo_tensor common_pages;
  int64_t num_pages;    /* 0 for the spec's */
  int32_t query_tokens; /* 0 if unknown */
  int32_t mask_columns;
} octavo_device_batch;

typedef struct octavo_run_options {
  float softmax_scale; /* 0 for 1 / sqrt(head_dim) */
  octavo_tensor lse;
  bool allow_padding;
  octavo_tensor sinks;
  octavo_tensor mask;
} octavo_run_options;

typedef struct octavo_state {
  octavo_tensor out;
  octavo_tensor lse;
} octavo_state;

/* Serves one thread and one stream at a time. */
typedef struct octavo_attention octavo_attention;

/* Below, `stream` is a cudaStream_t, or NULL for the default stream and on the CPU. */

OCTAVO_API octavo_status octavo_append(const octavo_kv_cache* cache, const octavo_tensor* k,
                                       const octavo_tensor* v, const octavo_tensor* slots,
                                       void* stream);

OCTAVO_API octavo_status octavo_merge(const octavo_state* parts, int32_t count,
                                      const octavo_state* merged, void* stream);

/* Sets `*attention` to a new instance, or to NULL if it fails. */
OCTAVO_API octavo_status octavo_attention_create(const octavo_cache_spec* spec,
                                                 const octavo_options* options,
                                                 octavo_attention** attention);

/* The same, for an instance whose results have the same bits in any batch and any chunk. */
OCTAVO_API octavo_status octavo_attention_create_batch_invariant(const octavo_cache_spec* spec,
                                                                 const octavo_options* options,
                                                                 octavo_attention** attention);

/* Takes NULL too. */
OCTAVO_API void octavo_attention_destroy(octavo_attention* attention);

OCTAVO_API octavo_status octavo_attention_plan(octavo_attention* attention,
                                               const octavo_batch* batch, void* stream);

OCTAVO_API octavo_status octavo_attention_plan_ragged(octavo_attention* attention,
                                                      const octavo_ragged_batch* batch,
                                                      void* stream);

OCTAVO_API octavo_status octavo_attention_plan_on_device(octavo_attention* attention,
                                                         const octavo_device_batch* batch,
                                                         void* stream);

/* OCTAVO_INVALID_ARGUMENT if the device has found a malformed batch since the last call. */
OCTAVO_API octavo_status octavo_attention_check(octavo_attention* attention);

/* `options` may be NULL. */
OCTAVO_API octavo_status octavo_attention_run(octavo_attention* attention, const octavo_tensor* q,
                                              const octavo_kv_cache* cache,
                                              const octavo_tensor* out,
                                              const octavo_run_options* options, void* stream);

/* The kernels that run, such as "cpu avx2". Valid as long as the instance; "" for NULL. */
OCTAVO_API const char* octavo_attention_kernels(const octavo_attention* attention);

/* The GPU memory that the instance holds; 0 for NULL. */
OCTAVO_API size_t octavo_attention_workspace_bytes(const octavo_attention* attention);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
