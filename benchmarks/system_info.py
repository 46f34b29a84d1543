"""Print the hardware, the versions and the BLAS kernel."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from mnist_bp.utils.system import get_cpu_count

cpu_info = Path("/proc/cpuinfo")
model_match = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
print(f"{model_match[1] if model_match else platform.machine()}, {get_cpu_count()} cores, {platform.system()}")
print(f"Python {platform.python_version()}, NumPy {np.__version__}, PyTorch {version('torch')}, JAX {version('jax')}")
for blas in threadpool_info():
    print(f"{blas['internal_api']} {blas['version']}, {blas.get('architecture')} kernel")
