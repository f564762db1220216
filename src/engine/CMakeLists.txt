octavo_library(engine
  biases.cpp cache_store.cpp capacity.cpp config.cpp constraint.cpp deep_stack.cpp draft_tuner.cpp
  drafter.cpp engine.cpp frame_pool.cpp hit.cpp host_tier.cpp llguidance.cpp loop.cpp mailbox.cpp
  mask_workers.cpp memory_budget.cpp neighbours.cpp pacer.cpp pager.cpp pager_admission.cpp
  pager_states.cpp prefix_tree.cpp prompt_shares.cpp queue.cpp ranks.cpp request.cpp runner.cpp
  runner_loading.cpp sampler_inputs.cpp scheduler.cpp scheduler_commit.cpp seats.cpp step_inputs.cpp
  submission.cpp token_edits.cpp token_rules.cpp)
target_link_libraries(octavo_engine PUBLIC octavo::model Threads::Threads PRIVATE ${CMAKE_DL_LIBS})
