octavo_library(model
  cache.cpp cache_layout.cpp cache_need.cpp checkpoint.cpp counters.cpp decoder.cpp
  decoder_memory.cpp delta_mixer.cpp feed.cpp file.cpp fusion.cpp grid.cpp kv_bounds.cpp
  layer_embedding.cpp mixer.cpp packed_tensor.cpp probe.cpp rope.cpp shard.cpp spec.cpp
  stored_matrix.cpp stored_narrow_matrix.cpp stored_rows.cpp stored_scales.cpp
  weight_source.cpp weights.cpp)
target_link_libraries(octavo_model PUBLIC octavo::attention octavo::ops PRIVATE OpenMP::OpenMP_CXX)
