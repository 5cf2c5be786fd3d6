# libFuzzer targets. They need Clang, and a build folder of their own: see fuzzing.py.
foreach(reader onnx caffe uff plan side_files cuda)
  add_executable(fuzz_${reader} EXCLUDE_FROM_ALL tests/fuzz/${reader}.c tests/fuzz/exercise.c)
  target_include_directories(fuzz_${reader} PRIVATE src cli)
  target_link_libraries(fuzz_${reader} PRIVATE kiln_static m -fsanitize=fuzzer)
  list(APPEND fuzzers fuzz_${reader})
endforeach()
target_compile_definitions(fuzz_onnx PRIVATE BUILD_FOLDER="${PROJECT_BINARY_DIR}")
target_compile_definitions(fuzz_side_files PRIVATE
  DIGITS_MODEL="${PROJECT_SOURCE_DIR}/examples/digits/digits.onnx")
foreach(reader onnx uff cuda)
  target_sources(fuzz_${reader} PRIVATE tests/fuzz/protobuf_mutator.c)
endforeach()
target_sources(fuzz_side_files PRIVATE cli/npy.c cli/npz.c cli/inflate.c
  cli/tensors.c cli/support.c cli/files.c cli/${system}/system.c cli/console.c)
add_library(idle_nvrtc MODULE EXCLUDE_FROM_ALL tests/fuzz/idle_nvrtc.c)
target_include_directories(idle_nvrtc PRIVATE src)
target_compile_options(idle_nvrtc PRIVATE -fno-sanitize=all)
target_compile_definitions(fuzz_cuda PRIVATE IDLE_NVRTC="$<TARGET_FILE:idle_nvrtc>")
add_dependencies(fuzz_cuda idle_nvrtc)
add_custom_target(fuzzers DEPENDS ${fuzzers})

if(NOT CMAKE_C_FLAGS MATCHES "fuzzer-no-link,address")
  return()
endif()

# Unrolled and fully instrumented, the CPU's inner loops take many minutes to compile, and
# src/base would only slow the search.
get_target_property(sources kiln_objects SOURCES)
foreach(source ${sources})
  if(source MATCHES "/cpu[/_]kernels/[^/]*$")
    set(options -O0 -fno-sanitize=all -fsanitize=address)
  elseif(source MATCHES "/src/base/")
    set(options -O1 -fno-sanitize=fuzzer-no-link)
  else()
    continue()
  endif()
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS ${options})
endforeach()
