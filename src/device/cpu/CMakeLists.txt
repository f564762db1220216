target_sources(octavo_device PRIVATE driver.cpp)
