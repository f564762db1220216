/* A prompt chunk and a decode in one call, over a paged FP8 cache in host memory. On a GPU, the
 * tensors hold device pointers and `.device = {.cuda = true}`, and the queries are BF16 or FP16. */

#include <octavo/octavo.h>
#include <stdio.h>
#include <stdlib.h>

enum { PAGES = 4, PAGE_SIZE = 2, HEADS = 2, DIM = 64 };

static void check(octavo_status status) {
  if (status == OCTAVO_OK) return;
  fprintf(stderr, "%s\n", octavo_last_error());
  exit(1);
}

int main(void) {
  static uint8_t keys[PAGES][PAGE_SIZE][DIM], values[PAGES][PAGE_SIZE][DIM];
  const octavo_kv_cache cache = {
      .k = {.data = keys, .dtype = OCTAVO_E4M3, .rank = 4, .shape = {PAGES, PAGE_SIZE, 1, DIM}},
      .v = {.data = values, .dtype = OCTAVO_E4M3, .rank = 4, .shape = {PAGES, PAGE_SIZE, 1, DIM}}};

  /* Request 0 has the values 1, 2, 3 on pages 3 and 0. Request 1 has 9 and 10 on page 2. */
  const float numbers[5] = {1, 2, 3, 9, 10};
  int64_t places[5] = {6, 7, 0, 4, 5};
  float tokens[5][DIM];
  for (int i = 0; i < 5 * DIM; ++i) tokens[i / DIM][i % DIM] = numbers[i / DIM];
  const octavo_tensor rows = {.data = tokens, .dtype = OCTAVO_F32, .rank = 3, .shape = {5, 1, DIM}};
  const octavo_tensor slots = {.data = places, .dtype = OCTAVO_I64, .rank = 1, .shape = {5}};
  check(octavo_append(&cache, &rows, &rows, &slots, NULL));

  const octavo_cache_spec spec = {.dtype = OCTAVO_E4M3,
                                  .num_pages = PAGES,
                                  .page_size = PAGE_SIZE,
                                  .num_kv_heads = 1,
                                  .head_dim = DIM};
  octavo_attention* attention;
  check(octavo_attention_create(&spec, &(octavo_options){.num_heads = HEADS}, &attention));

  /* Request 0 is a chunk of three tokens, and request 1 decodes its second. */
  const octavo_batch batch = {.requests = 2,
                              .query_offsets = (int32_t[]){0, 3, 4},
                              .kv_lengths = (int32_t[]){3, 2},
                              .page_offsets = (int32_t[]){0, 2, 3},
                              .page_ids = (int32_t[]){3, 0, 2},
                              .num_page_ids = 3};
  check(octavo_attention_plan(attention, &batch, NULL));

  /* With queries of zero, each token gets the mean of the values that it may see. */
  static float queries[4][HEADS][DIM], means[4][HEADS][DIM];
  const octavo_tensor q = {
      .data = queries, .dtype = OCTAVO_F32, .rank = 3, .shape = {4, HEADS, DIM}};
  octavo_tensor out = q;
  out.data = means;
  check(octavo_attention_run(attention, &q, &cache, &out, NULL, NULL));
  printf("Octavo %s, %s\n", octavo_version(), octavo_attention_kernels(attention));
  for (int token = 0; token < 4; ++token)
    printf("token %d averages to %g\n", token, means[token][0][0]);
  octavo_attention_destroy(attention);
  return 0;
}
