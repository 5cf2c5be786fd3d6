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
if(WIN32)
  include(cmake/windows/system.cmake)
else()
  set(system posix)
  set(system_libraries -pthread m ${CMAKE_DL_LIBS})
  add_compile_definitions(_GNU_SOURCE)
endif()

add_compile_options(${as_gcc}-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
  -Wno-missing-field-initializers ${as_gcc}-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=
  $<$<C_COMPILER_ID:GNU>:-Wno-clobbered> $<$<BOOL:${KILN_WERROR}>:-Werror>)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
# Of the subfolders of base, only the system's own is compiled.
list(FILTER library_sources EXCLUDE REGEX "/src/base/[^/]+/[^/]+$")
file(GLOB system_sources CONFIGURE_DEPENDS src/base/${system}/*.c)
list(APPEND library_sources ${system_sources})
add_library(kiln_objects OBJECT ${library_sources})
target_include_directories(kiln_objects PUBLIC include src)
target_compile_definitions(kiln_objects PRIVATE $<$<BOOL:${WIN32}>:KILN_BUILDING_LIBRARY>)
set_source_files_properties(src/base/version.c PROPERTIES
  COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")
# These run once in a build and make no long passes over weights, so they are compiled for size.
file(GLOB_RECURSE cold_sources src/lower/*.c src/schedule/*.c src/cuda/emit/*.c src/cuda/families/*.c
  src/cuda/product/*.c src/network/*.c src/config/*.c src/builder/*.c src/inspect/*.c
  src/formats/caffe/*.c src/formats/uff/*.c)
set_source_files_properties(${cold_sources} PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:${as_gcc}-Os>)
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
  target_link_libraries(${library} PRIVATE ${system_libraries})
endforeach()
if(WIN32)
  set_target_properties(kiln PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
else()
  set_target_properties(kiln_static PROPERTIES OUTPUT_NAME kiln)
endif()

include(cmake/command.cmake)
include(cmake/install.cmake)
if(UNIX)
  include(cmake/hosts.cmake)
endif()

add_executable(classify EXCLUDE_FROM_ALL examples/digits/classify.c)
add_executable(generate EXCLUDE_FROM_ALL examples/generate.c)
add_executable(network_api EXCLUDE_FROM_ALL examples/network_api.c)
target_link_libraries(classify PRIVATE kiln::kiln)
target_link_libraries(generate PRIVATE kiln::kiln)
target_link_libraries(network_api PRIVATE kiln::kiln)

if(KILN_TESTS)
  enable_testing()
  file(GLOB unit_tests CONFIGURE_DEPENDS tests/unit/*.c)
  foreach(source ${unit_tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    target_include_directories(${name} PRIVATE src tests)
    target_link_libraries(${name} PRIVATE kiln_static ${system_libraries})
    add_test(NAME ${name} COMMAND ${name})
    list(APPEND test_programs ${name})
  endforeach()
  add_custom_target(test_programs DEPENDS classify generate network_api ${test_programs})
  file(GLOB test_scripts CONFIGURE_DEPENDS tests/*/targets.cmake)
  foreach(script ${test_scripts})
    include(${script})
  endforeach()
endif()
