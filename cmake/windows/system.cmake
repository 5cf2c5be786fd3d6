# What Windows changes, for Clang with MinGW-w64's headers or as clang-cl with Microsoft's.
if(NOT CMAKE_C_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "On Windows, Kiln needs Clang's vector extensions and 128-bit integers. "
    "Pass -T ClangCL to Visual Studio's generator, or -DCMAKE_C_COMPILER=clang-cl to Ninja's.")
endif()
set(system windows)
set(system_libraries advapi32)
add_compile_definitions(_WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN NOMINMAX _USE_MATH_DEFINES
  _CRT_SECURE_NO_WARNINGS _CRT_NONSTDC_NO_WARNINGS)
# Programs get as much stack as on Linux.
if(MSVC)
  set(as_gcc /clang:) # the prefix for an option that clang-cl would take for Microsoft's
  # Nothing else has the division of 128-bit integers, or the table of the processor's features.
  execute_process(COMMAND ${CMAKE_C_COMPILER} /clang:--rtlib=compiler-rt /clang:-print-libgcc-file-name
    OUTPUT_VARIABLE builtins OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(TO_CMAKE_PATH "${builtins}" builtins)
  list(APPEND system_libraries "${builtins}")
  string(APPEND CMAKE_EXE_LINKER_FLAGS " /STACK:8388608 /MANIFEST:NO")
else()
  string(APPEND CMAKE_EXE_LINKER_FLAGS " -Wl,--stack,8388608")
  set(math ${PROJECT_BINARY_DIR}/math.lib)
  if(${CMAKE_CURRENT_LIST_DIR}/math.def IS_NEWER_THAN ${math})
    execute_process(COMMAND ${CMAKE_DLLTOOL} -m i386:x86-64 -d ${CMAKE_CURRENT_LIST_DIR}/math.def -l ${math})
  endif()
  list(APPEND system_libraries ${math})
endif()
