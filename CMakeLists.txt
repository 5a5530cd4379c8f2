cmake_minimum_required(VERSION 3.24)
project(pdavi_fast LANGUAGES CXX)

option(PDAVI_CUDA "Build the CUDA kernels where nvcc is found" ON)
option(PDAVI_SANITIZE "Build the CPU kernels with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # LTO could inline one instruction set's code into another's

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "OpenMP was not found: the CPU kernels will use one thread")
endif()
include_directories(csrc)

add_library(cpu_options INTERFACE)
target_compile_options(cpu_options INTERFACE -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns about its own AVX-512 header
target_link_libraries(cpu_options INTERFACE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
if(PDAVI_SANITIZE)
  target_compile_definitions(cpu_options INTERFACE PDAVI_SANITIZE)
  target_compile_options(cpu_options INTERFACE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(cpu_options INTERFACE -fsanitize=address,undefined)
endif()

pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu.cpp csrc/cpu/memory.cpp)
target_compile_definitions(_cpu PRIVATE PDAVI_THREADED=$<BOOL:${OpenMP_CXX_FOUND}>)
target_link_libraries(_cpu PRIVATE cpu_options)

# The same sources once per instruction set, each in a namespace of its name. Call this from the oldest set to the
# newest: of the standard-library templates that they share, the linker keeps the first copy.
function(add_instruction_set name)
  add_library(${name} OBJECT
    csrc/cpu/cross_entropy.cpp
    csrc/cpu/entropy.cpp
    csrc/cpu/js_divergence.cpp
    csrc/cpu/js_divergence_backward.cpp
    csrc/cpu/operations.cpp
    csrc/cpu/pairwise/gradient_accumulator.cpp
    csrc/cpu/pairwise/joint_kernel.cpp
    csrc/cpu/pairwise/kernel_evaluator.cpp
    csrc/cpu/pairwise/kernel_forms.cpp
    csrc/cpu/pairwise/kernel_matrix.cpp
    csrc/cpu/pairwise/kernel_mixture.cpp
    csrc/cpu/pairwise/kernel_product.cpp
    csrc/cpu/pairwise/kernel_sum_backward.cpp
    csrc/cpu/pairwise/mmd.cpp
    csrc/cpu/pairwise/packed_rows.cpp
    csrc/cpu/pairwise/pair_statistics.cpp
    csrc/cpu/pairwise/paired_kernel_sums.cpp
    csrc/cpu/pairwise/signed_columns.cpp
    csrc/cpu/row_products.cpp
    csrc/cpu/scale.cpp)
  target_compile_definitions(${name} PRIVATE PDAVI_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE cpu_options)
  target_link_libraries(_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE PDAVI_X86)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()

find_program(NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(PDAVI_CUDA AND NVCC)
  # Configured and built apart, so that an nvcc that is too old or fails costs the CUDA kernels and not the install.
  add_custom_target(cuda ALL VERBATIM
    COMMAND ${CMAKE_COMMAND} --fresh -G ${CMAKE_GENERATOR} -S ${CMAKE_CURRENT_SOURCE_DIR}/csrc/cuda -B cuda-build
      -DCMAKE_CUDA_COMPILER=${NVCC} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_BUILD_TYPE=${CMAKE_BUILD_TYPE}
      -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
      -DPython_EXECUTABLE=${Python_EXECUTABLE} -Dpybind11_DIR=${pybind11_DIR}
    && ${CMAKE_COMMAND} --build cuda-build
    || ${CMAKE_COMMAND} -E echo "warning: the CUDA kernels were not built, so GPUs will use Triton alone")
endif()
