# libjaxfhe_cuda.so. The parent enables the CUDA language and sets XLA_FFI_INCLUDE.
find_package(CUDAToolkit 12.8 REQUIRED)
find_package(Threads REQUIRED)

# Clusters, the copy engine and 227 KiB of shared memory. These are launched on Hopper only.
add_library(jaxfhe_cuda_hopper OBJECT half_sm.cu latency.cu multi_bit.cu multi_bit_throughput.cu
                                      throughput.cu two_level_throughput.cu)
set_target_properties(jaxfhe_cuda_hopper PROPERTIES CUDA_ARCHITECTURES "90a-real")

# Machine code runs on every later card of its own major version. For any other card the driver
# compiles sm_80's PTX, but only if it is at least as new as the nvcc that made it.
set(architectures 80 90a-real)
if(JAXFHE_BLACKWELL)
  list(APPEND architectures 100-real 120-real)
endif()
add_library(jaxfhe_cuda MODULE api.cc key.cc plan.cc run_plan.cc general.cu portable.cu cmux_api.cc
                               cmux.cu $<TARGET_OBJECTS:jaxfhe_cuda_hopper>)
set_target_properties(jaxfhe_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}")

set_target_properties(jaxfhe_cuda jaxfhe_cuda_hopper PROPERTIES
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden
  POSITION_INDEPENDENT_CODE ON)
target_include_directories(jaxfhe_cuda SYSTEM PRIVATE ${XLA_FFI_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(jaxfhe_cuda PRIVATE Threads::Threads)
# The static runtime stays private, so it cannot meet the one that JAX loads.
target_link_options(jaxfhe_cuda PRIVATE "LINKER:--exclude-libs,ALL")

install(TARGETS jaxfhe_cuda LIBRARY DESTINATION jaxfhe/backends)
