octavo_library(engine
  biases.cpp config.cpp constraint.cpp deep_stack.cpp engine.cpp llguidance.cpp loop.cpp mailbox.cpp
  mask_workers.cpp memory_budget.cpp pacer.cpp page_pool.cpp pager.cpp prefix_cache.cpp ranks.cpp
  request.cpp runner.cpp scheduler.cpp step_inputs.cpp submission.cpp token_edits.cpp
  token_rules.cpp)
target_link_libraries(octavo_engine PUBLIC octavo::model Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
