"""Compile for an NVIDIA card that is not there, with XLA's real GPU compiler."""

import re
import subprocess
import warnings
from importlib import metadata
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util
from jax.experimental import topologies

from jaxserve.sharding import make_mesh, sharding


class Card(NamedTuple):
    name: str
    major: int
    minor: int
    shared_bytes: int
    num_cores: int
    memory_gib: int


CARDS = {
    "A100": Card("NVIDIA A100", 8, 0, 166_912, 108, 40),
    "L4": Card("NVIDIA L4", 8, 9, 101_376, 58, 22),
    "H100": Card("NVIDIA H100", 9, 0, 232_448, 132, 80),
}


def mesh_of(card, count=1):
    """Bandwidth, cache and clock only steer XLA's cost model, and are not the card's own."""
    hopper = "feature_extension: ACCELERATED_FEATURES" if card.major >= 9 else ""
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.major} minor: {card.minor} {hopper} }}
            core_count: {card.num_cores} fpus_per_core: 128 clock_rate_ghz: 1.5
            device_memory_size: {card.memory_gib * 2**30}
            memory_bandwidth: {2 * 10**12} l2_cache_size: {40 * 2**20}
            shared_memory_per_block: 49152
            shared_memory_per_block_optin: {card.shared_bytes}
            shared_memory_per_core: {card.shared_bytes + 1024}
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            driver_version: "13.0.0" runtime_version: "12.9.0"
            compile_time_toolkit_version: "12.9.0" dnn_version: "9.10.0"
        }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return make_mesh(topology.devices)


def shape_on(mesh, dims, dtype="int32", split_axis=None):
    return jax.ShapeDtypeStruct(dims, dtype, sharding=sharding(mesh, split_axis))


def param_shapes(weights, mesh):
    """The tree that the loader would place, from arrays whose items take no memory."""
    shapes = {}
    for weight in weights:
        kind = "float32" if weight.is_exact else "V0"
        dims = weight.arrange(*(np.zeros(dims, kind) for dims in weight.sources.values())).shape
        shapes[weight.path] = shape_on(
            mesh, dims, kind.replace("V0", "bfloat16"), weight.split_axis
        )
    return traverse_util.unflatten_dict(shapes, sep="/")


def compile_for(mesh, jitted, *args, dump_to=None):
    options = {"xla_dump_to": str(dump_to), "xla_dump_emitter_re": "ptx"} if dump_to else {}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error reading persistent")  # no client can load it
        return jitted.lower(*args).compile(compiler_options=options)


def spilled_bytes(dump, kernel_name):
    """What ptxas spills in each distinct dumped kernel of that name."""
    ptxas = next(f for f in metadata.files("nvidia-cuda-nvcc-cu12") if f.name == "ptxas").locate()
    spills = []
    for path in dump.glob("*.ptx"):
        source = path.read_text()
        if entries := re.findall(rf"\.entry ({kernel_name}\w*)", source):
            target = re.search(r"\.target (\w+)", source)[1]
            command = [ptxas, "-v", "-arch", target, "-e", ",".join(entries), path]
            command += ["-o", dump / "kernel.cubin"]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            spills += map(int, re.findall(r"(\d+) bytes spill stores", report))
    return spills
