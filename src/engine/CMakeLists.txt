octavo_library(engine
  config.cpp engine.cpp loop.cpp mailbox.cpp memory_budget.cpp page_pool.cpp pager.cpp
  prefix_cache.cpp request.cpp runner.cpp scheduler.cpp step_inputs.cpp submission.cpp
  token_edits.cpp)
target_link_libraries(octavo_engine PUBLIC octavo::model Threads::Threads)
