# pdavi_fast._cuda. A project of its own, so that the main build goes on if nvcc is too old or fails.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES 80-real 90 CACHE STRING "Machine code for sm_80 and sm_90, and PTX for later GPUs")
project(pdavi_fast_cuda LANGUAGES CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "The CUDA kernels need nvcc 12 or newer, not ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_cuda NO_EXTRAS
  ../bindings/cuda.cpp
  argument_array.cu
  cross_entropy.cu
  entropy.cu
  js_divergence.cu
  js_divergence_backward.cu
  js_small.cu
  kernel_matrix.cu
  kernel_matrix_small.cu
  mmd.cu
  mmd_small.cu
  scale.cu)
target_include_directories(_cuda PRIVATE .. ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)  # keeps this CUDA runtime apart from torch's
