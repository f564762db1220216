octavo_test(core SOURCES aliasing_test.cpp codec_test.cpp tensor_test.cpp LIBRARIES octavo::core)
