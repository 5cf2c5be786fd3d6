# Compiles the CPU's inner loops once more for each instruction set; the library's own copy of them
# is the portable one. They never contract a multiply and an add unasked, so that a result's bits do
# not depend on which copy of a loop made it.
file(GLOB cpu_kernel_files CONFIGURE_DEPENDS src/cpu/kernels/*.c)
set(cpu_kernel_options -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
list(TRANSFORM cpu_kernel_options PREPEND "${as_gcc}")
set_source_files_properties(${cpu_kernel_files} PROPERTIES COMPILE_OPTIONS "${cpu_kernel_options}")

function(kiln_add_instruction_set name)
  set(wrappers "")
  foreach(path ${cpu_kernel_files})
    get_filename_component(file ${path} NAME)
    set(wrapper ${PROJECT_BINARY_DIR}/cpu_kernels/${name}_${file})
    string(TOUPPER ${name} macro)
    file(CONFIGURE OUTPUT ${wrapper}
      CONTENT "#define KILN_${macro}\n#include \"cpu/kernels/${file}\"\n")
    list(APPEND wrappers ${wrapper})
  endforeach()
  set_source_files_properties(${wrappers} PROPERTIES COMPILE_OPTIONS "${cpu_kernel_options};${ARGN}")
  target_sources(kiln_objects PRIVATE ${wrappers})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  kiln_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  kiln_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  set_source_files_properties(src/cpu/isa.c PROPERTIES COMPILE_DEFINITIONS KILN_HAS_X86_KERNELS)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  kiln_add_instruction_set(neon)
  set_source_files_properties(src/cpu/isa.c PROPERTIES COMPILE_DEFINITIONS KILN_HAS_NEON_KERNELS)
endif()
