"""Start this package's other processes."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def start_module(
    module: str, *args: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[Any]:
    """A Python process that finds this very package, and nothing in the working folder."""
    root, paths = str(Path(__file__).parents[1]), sys.path[1:]
    if root not in paths:  # as site-packages, it must stay behind the standard library
        paths.insert(0, root)
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *args], env=environment, **options)
