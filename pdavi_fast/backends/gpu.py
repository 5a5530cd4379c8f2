"""Check that a GPU is available for the Triton and CUDA back ends."""

import torch

MIN_COMPUTE_CAPABILITY = (8, 0)


def require_gpu() -> None:
    """Raise ImportError with the reason unless the kernels can run on every visible GPU."""
    if torch.version.cuda is None:
        raise ImportError("this build of torch has no CUDA support")
    if not torch.cuda.is_available():
        raise ImportError("torch finds no NVIDIA GPU")
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(index) < MIN_COMPUTE_CAPABILITY:
            raise ImportError(f"{torch.cuda.get_device_name(index)} is older than compute capability 8.0")
