add_library(jaxfhe_cpu MODULE
  binding.cc calibration.cc digit_survey.cc dispatch.cc key_transform.cc pairing.cc processors.cc)
target_include_directories(jaxfhe_cpu SYSTEM PRIVATE ${XLA_FFI_INCLUDE})
target_compile_options(jaxfhe_cpu PRIVATE -Wall -Wextra)

# Compiles kernel.cc into the namespace `name`, with the flags that follow it.
function(add_kernel name)
  add_library(jaxfhe_cpu_${name} OBJECT kernel.cc)
  target_compile_definitions(jaxfhe_cpu_${name} PRIVATE JAXFHE_ISA=${name})
  # Never -ffast-math: it would optimise away the rounding in to_torus().
  target_compile_options(jaxfhe_cpu_${name} PRIVATE
    -Wall -Wextra -Wno-psabi -fno-fast-math -ffp-contract=fast ${ARGN})
  target_link_libraries(jaxfhe_cpu PRIVATE jaxfhe_cpu_${name})
endfunction()

add_kernel(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel(avx2 -mavx2 -mfma)
  add_kernel(avx512 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(jaxfhe_cpu PRIVATE JAXFHE_X86_KERNELS)
endif()

install(TARGETS jaxfhe_cpu LIBRARY DESTINATION jaxfhe/backends)
