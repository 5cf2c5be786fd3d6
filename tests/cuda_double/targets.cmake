# Stand-ins for the CUDA driver and NVRTC that run kernels on the host; README.md explains them.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  enable_language(CXX)
  set(here ${CMAKE_CURRENT_LIST_DIR})
  set(folder ${PROJECT_BINARY_DIR}/cuda_double)
  file(GLOB driver_sources CONFIGURE_DEPENDS ${here}/driver/*.cpp)
  add_library(double_driver SHARED EXCLUDE_FROM_ALL ${driver_sources})
  add_library(double_nvrtc SHARED EXCLUDE_FROM_ALL ${here}/nvrtc.cpp)
  target_compile_definitions(double_nvrtc PRIVATE HOST_COMPILER="${CMAKE_CXX_COMPILER}"
    INCLUDE_FOLDER="${here}" CACHE_FOLDER="${folder}/cache")
  if(WIN32)
    set_target_properties(double_driver PROPERTIES PREFIX "" OUTPUT_NAME nvcuda)
  else()
    set_target_properties(double_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
  endif()
  set_target_properties(double_nvrtc PROPERTIES OUTPUT_NAME nvrtc_double)
  foreach(library double_driver double_nvrtc)
    target_include_directories(${library} PRIVATE src ${here})
    # The project's options include some that are for C alone.
    set_target_properties(${library} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden
      LIBRARY_OUTPUT_DIRECTORY ${folder} RUNTIME_OUTPUT_DIRECTORY ${folder}
      COMPILE_OPTIONS "-O2;-Wall;-Wextra;-Wno-missing-field-initializers;$<$<BOOL:${WIN32}>:-Wno-format>")
    target_link_libraries(${library} PRIVATE $<IF:$<BOOL:${WIN32}>,-static,${system_libraries}>)
  endforeach()
  add_custom_target(cuda_double DEPENDS double_driver double_nvrtc)
  add_dependencies(test_programs cuda_double)
endif()
