"""Compile published shapes for an H100: `python -m tests.checks.shapes_report [NAME ...]`.

It needs the extra `gpu-compiler` and no card, and fails if a step is not one graph in place. Each
model has one layer of each kind, since most would not fit one card.
"""

import sys
import tempfile
from pathlib import Path

from tests.core.runtime.test_gpu_compile import check_shape
from tests.helpers.published_shapes import PUBLISHED, shallow

if __name__ == "__main__":
    print("model                 tokens  kernels  temporary MiB")
    for name in sys.argv[1:] or PUBLISHED:
        with tempfile.TemporaryDirectory() as folder:
            figures = check_shape(Path(folder), shallow(name), 1, 2048, has_tower=True)
        for length, (kernels, size) in figures.items():
            print(f"{name:21}{length:7}{kernels:9}{size / 2**20:15.1f}", flush=True)
