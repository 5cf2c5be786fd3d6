# Cross-builds for 64-bit Windows with Clang and MinGW-w64's headers. The C library is Windows' own
# UCRT, so nothing has to be shipped beside kiln.dll. GCC would not align the stack for AVX.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(triple x86_64-w64-mingw32)
set(CMAKE_C_COMPILER clang)
set(CMAKE_C_COMPILER_TARGET ${triple})
set(CMAKE_C_FLAGS_INIT -D_UCRT)
set(CMAKE_C_STANDARD_LIBRARIES -lucrt CACHE STRING "")
find_program(CMAKE_AR ${triple}-ar REQUIRED)
find_program(CMAKE_RANLIB ${triple}-ranlib REQUIRED)
set(CMAKE_DLLTOOL ${triple}-dlltool)
set(CMAKE_RC_COMPILER ${triple}-windres)
# Only the tests have C++, and Debian's C++ library is built for GCC and the older C library.
set(CMAKE_CXX_COMPILER ${triple}-g++-posix)

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
get_filename_component(libgcc_folder "${libgcc}" DIRECTORY)
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-fuse-ld=lld -static-libgcc -L${libgcc_folder}")
endforeach()
