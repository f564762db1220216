octavo_test(planner SOURCES budget_test.cpp layout_test.cpp cascade_test.cpp planner_test.cpp LIBRARIES octavo::core)
