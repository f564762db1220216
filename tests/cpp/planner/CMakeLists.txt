octavo_test(planner SOURCES layout_test.cpp planner_test.cpp LIBRARIES octavo::core)
