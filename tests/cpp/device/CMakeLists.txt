octavo_test(device SOURCES group_test.cpp LIBRARIES octavo::device Threads::Threads)
