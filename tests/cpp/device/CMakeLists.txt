octavo_test(device SOURCES group_test.cpp host_frames_test.cpp LIBRARIES octavo::device Threads::Threads)
