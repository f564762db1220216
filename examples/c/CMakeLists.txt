cmake_minimum_required(VERSION 3.25)
project(mixed_batch LANGUAGES C)

find_package(octavo REQUIRED)

add_executable(mixed_batch mixed_batch.c)
target_link_libraries(mixed_batch PRIVATE octavo::c)
