find_package(GTest REQUIRED)

add_library(require_gpu OBJECT require_gpu.cpp)
target_link_libraries(require_gpu PRIVATE octavo::device GTest::gtest)

# octavo_test(NAME SOURCES... LIBRARIES...) makes the GoogleTest program test_NAME.
function(octavo_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(test_${name} ${arg_SOURCES} $<TARGET_OBJECTS:require_gpu>)
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(test_${name} PRIVATE ${arg_LIBRARIES} octavo::device GTest::gmock GTest::gtest_main)
  # The code under test is optimised in its library; the tests themselves compile faster without.
  target_compile_options(test_${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND test_${name})
endfunction()

add_subdirectory(core)
add_subdirectory(device)
add_subdirectory(planner)
add_subdirectory(attention)
if(OCTAVO_ENGINE)
  add_subdirectory(ops)
  add_subdirectory(engine)
endif()
