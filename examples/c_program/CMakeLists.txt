cmake_minimum_required(VERSION 3.16)
project(find_spots C)

add_subdirectory(spots)  # written by onnxcc export
add_executable(find_spots main.c)
target_link_libraries(find_spots spots spots_pool)
