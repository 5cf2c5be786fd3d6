cmake_minimum_required(VERSION 3.18)
project(kiln VERSION 0.1.0 LANGUAGES C)

option(KILN_WERROR "Treat warnings as errors" OFF)
option(KILN_TESTS "Build the tests" ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
  -Wno-missing-field-initializers -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=
  $<$<C_COMPILER_ID:GNU>:-Wno-clobbered> $<$<BOOL:${KILN_WERROR}>:-Werror>)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
# Of the subfolders of base, only the system's own is compiled.
set(system posix)
list(FILTER library_sources EXCLUDE REGEX "/src/base/[^/]+/[^/]+$")
file(GLOB system_sources CONFIGURE_DEPENDS src/base/${system}/*.c)
list(APPEND library_sources ${system_sources})
add_library(kiln_objects OBJECT ${library_sources})
target_include_directories(kiln_objects PUBLIC include src)
set_source_files_properties(src/base/version.c PROPERTIES
  COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")
file(GLOB_RECURSE library_includes CONFIGURE_DEPENDS src/*.h src/*.cu src/*.cuh)
add_custom_command(OUTPUT source_hash.c
  COMMAND ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR}/src -DOUTPUT=source_hash.c
          -P ${PROJECT_SOURCE_DIR}/cmake/source_hash.cmake
  DEPENDS ${library_sources} ${library_includes} cmake/source_hash.cmake VERBATIM)
target_sources(kiln_objects PRIVATE ${PROJECT_BINARY_DIR}/source_hash.c)
include(cmake/cuda_kernels.cmake)
include(cmake/cpu_kernels.cmake OPTIONAL)

add_library(kiln SHARED $<TARGET_OBJECTS:kiln_objects>)
add_library(kiln_static STATIC $<TARGET_OBJECTS:kiln_objects>)
add_library(kiln::kiln ALIAS kiln)
foreach(library kiln kiln_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE -pthread m ${CMAKE_DL_LIBS})
endforeach()
set_target_properties(kiln_static PROPERTIES OUTPUT_NAME kiln)

include(cmake/command.cmake)
include(cmake/install.cmake)

add_executable(classify EXCLUDE_FROM_ALL examples/digits/classify.c)
add_executable(network_api EXCLUDE_FROM_ALL examples/network_api.c)
target_link_libraries(classify PRIVATE kiln::kiln)
target_link_libraries(network_api PRIVATE kiln::kiln)

if(KILN_TESTS)
  enable_testing()
  file(GLOB unit_tests CONFIGURE_DEPENDS tests/unit/*.c)
  foreach(source ${unit_tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    target_include_directories(${name} PRIVATE src tests)
    target_link_libraries(${name} PRIVATE kiln_static Threads::Threads m)
    add_test(NAME ${name} COMMAND ${name})
    list(APPEND test_programs ${name})
  endforeach()
  add_custom_target(test_programs DEPENDS classify network_api ${test_programs})
  file(GLOB test_scripts CONFIGURE_DEPENDS tests/*/targets.cmake)
  foreach(script ${test_scripts})
    include(${script})
  endforeach()
endif()
