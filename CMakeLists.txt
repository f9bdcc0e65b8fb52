cmake_minimum_required(VERSION 3.24)
project(jaxfhe LANGUAGES CXX)

set(JAXFHE_CUDA AUTO CACHE STRING
    "Build the CUDA kernels: AUTO (where nvcc works), ON or FETCH (fail where it does not), or OFF")
option(JAXFHE_BLACKWELL "Give the CUDA kernels machine code for Blackwell cards too" ON)
option(JAXFHE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
  OUTPUT_VARIABLE XLA_FFI_INCLUDE
  COMMAND_ERROR_IS_FATAL ANY)

if(JAXFHE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE -O1)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(ffi/cpu)
# A machine with no nvcc can still price a GPU.
target_sources(jaxfhe_cpu PRIVATE ffi/cuda/plan.cc ffi/cuda/plan_api.cc)

if(NOT JAXFHE_CUDA)
  return()
endif()

# Without a toolkit, NVIDIA's nvcc package will do. jax[cuda13] brings only a part of it.
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
    OUTPUT_VARIABLE python_path)
  list(TRANSFORM python_path APPEND /nvidia/cu13)
  find_path(pip_toolkit include/nv/target PATHS ${python_path} NO_DEFAULT_PATH NO_CACHE)
  if(NOT JAXFHE_CUDA STREQUAL FETCH)
    find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
  endif()
  if(nvcc)
    set(ENV{CUDACXX} ${nvcc})
  elseif(EXISTS ${pip_toolkit}/bin/nvcc)
    set(ENV{CUDACXX} ${pip_toolkit}/bin/nvcc)
    # That nvcc looks for its libraries in lib64, and CMake for a libcudart.so with no version.
    set(CUDA_CUDART ${pip_toolkit}/lib/libcudart.so.13 CACHE FILEPATH "")
    set(ENV{CUDAFLAGS} "-L${pip_toolkit}/lib $ENV{CUDAFLAGS}")
  endif()
endif()

# enable_language cannot fail without ending the whole build, so the compiler is tried first. One
# that is already in the cache has either passed, or was asked for by name with -D.
if(CMAKE_CUDA_COMPILER)
  set(nvcc_works TRUE)
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  # The trial is a project of its own, which sees only the environment.
  if(CMAKE_CUDA_HOST_COMPILER)
    set(ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  if(CMAKE_CUDA_FLAGS)
    set(ENV{CUDAFLAGS} "${CMAKE_CUDA_FLAGS}")
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  set(nvcc_works ${CMAKE_CUDA_COMPILER})
  # If kept, a failure would outlast its cure, and a success would drop the arguments in CUDACXX.
  unset(CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
endif()

if(nvcc_works)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    add_subdirectory(ffi/cuda)
    return()
  endif()
  set(problem "${CMAKE_CUDA_COMPILER} is version ${CMAKE_CUDA_COMPILER_VERSION}. Put a newer one on PATH")
elseif("$ENV{CUDACXX}" STREQUAL "")
  set(problem "none was found. Put one on PATH")
else()
  string(CONCAT problem
    "$ENV{CUDACXX} cannot compile a test program. Most often it rejects the host's C++ compiler as "
    "too new; run it on an empty .cu file to see. Name a compiler that it accepts in CUDAHOSTCXX")
endif()

if(JAXFHE_CUDA STREQUAL AUTO)
  set(severity STATUS)
else()
  set(severity FATAL_ERROR)
endif()
message(${severity}
  "The CUDA kernels are not built: they need nvcc 12.8 or later, and ${problem}, "
  "or set JAXFHE_CUDA=FETCH to have pip fetch nvcc 13, or JAXFHE_CUDA=OFF to do without.")
