cmake_minimum_required(VERSION 3.18)
project(kiln_plugin_example LANGUAGES C)
find_package(kiln REQUIRED)

# A plugin needs Kiln's headers, but not its library.
add_library(repeat_rows MODULE repeat_rows.c)
target_include_directories(repeat_rows PRIVATE
  $<TARGET_PROPERTY:kiln::kiln,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(repeat_rows PRIVATE ${CMAKE_DL_LIBS})
