// pdavi_fast._cuda: the CUDA kernels, which allocate their scratch memory through torch.
#include <cuda_runtime.h>

#include "bindings/kernel_table.h"
#include "cuda/operations.h"

namespace py = pybind11;

namespace pdavi::cuda {
namespace {

py::handle allocate_callback, release_callback;  // for the current device; never freed

const Kernels kernels = {PDAVI_OPERATIONS(PDAVI_ENTRY)};

void initialize(py::function allocate, py::function release) {
  int device_count = 0;
  const cudaError_t status = cudaGetDeviceCount(&device_count);
  if (status != cudaSuccess) throw py::import_error(std::string("CUDA cannot start: ") + cudaGetErrorString(status));
  allocate_callback = allocate.release();
  release_callback = release.release();
}

}  // namespace

std::shared_ptr<void> allocate_device_memory(Index byte_count) {
  const py::gil_scoped_acquire gil;
  if (!allocate_callback)
    throw std::logic_error("_cuda.start must be called before a kernel that needs scratch memory");
  return std::shared_ptr<void>(PyLong_AsVoidPtr(allocate_callback(byte_count).ptr()), [](void* data) {
    const py::gil_scoped_acquire gil;
    release_callback(reinterpret_cast<std::uintptr_t>(data));
  });
}

}  // namespace pdavi::cuda

PYBIND11_MODULE(_cuda, module) {
  pdavi::bindings::import_torch();
  pdavi::bindings::define_kernels(module.def_submodule("kernels"), pdavi::cuda::kernels);
  module.def("start", pdavi::cuda::initialize);
  module.attr("runtime_version") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}
