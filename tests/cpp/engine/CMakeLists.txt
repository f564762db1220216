octavo_test(engine
  SOURCES
    cache_groups_test.cpp cache_layout_test.cpp stand_in.cpp
    decoder_test.cpp engine_test.cpp grammar_test.cpp invariance_test.cpp neighbours_test.cpp memory_budget_test.cpp
    pacer_test.cpp paging_test.cpp ranks_test.cpp scheduler_test.cpp simulator.cpp tiny_model.cpp
    host_tier_test.cpp queue_test.cpp scheduler_property_test.cpp
    draft_tuner_test.cpp speculation_test.cpp token_edits_test.cpp spec_test.cpp weights_test.cpp
  LIBRARIES octavo::engine)
