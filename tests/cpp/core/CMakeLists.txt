octavo_test(core SOURCES codec_test.cpp tensor_test.cpp LIBRARIES octavo::core)
