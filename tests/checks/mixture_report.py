"""Compile three mixtures whole for an H100: `python -m tests.checks.mixture_report`.

It needs the extra `gpu-compiler` and no card, and fails if a step is not one graph in place.
"""

import tempfile
from pathlib import Path

from tests.core.runtime.test_gpu_compile import MIXTURES, check_mixture

if __name__ == "__main__":
    print("model            tokens  kernels a layer  temporary MiB")
    for name, config in MIXTURES.items():
        with tempfile.TemporaryDirectory() as folder:
            for length, (kernels, size) in check_mixture(Path(folder), config, 1, 2048).items():
                each = kernels / config["num_hidden_layers"]
                print(f"{name:16}{length:7}{each:17.1f}{size / 2**20:15.1f}", flush=True)
