"""The device on which a task runs PyTorch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def has_gpu() -> bool:
    """Importing torch takes seconds, which a machine without NVIDIA's driver is spared."""
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return False
    import torch

    return torch.cuda.is_available()


def uses_gpu(wanted: str) -> bool:
    return wanted == "cuda" or (wanted == "auto" and has_gpu())


def choose_device(wanted: str) -> "torch.device":
    import torch

    if not uses_gpu(wanted):
        return torch.device("cpu")
    # Adding up a row's gradients in a different order each time would make runs differ.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("cuda", int(os.environ.get("SPARKUGC_GPU", "0")))
