"""Compile for an NVIDIA card that is not there, with XLA's real GPU compiler."""

import contextlib
import enum
import importlib.util
import json
import math
import re
import subprocess
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from jaxserve.checkpoint.checkpoint import read_checkpoint
from jaxserve.checkpoint.source import Source
from jaxserve.config import EngineConfig
from jaxserve.core.loading import capacity, placement
from jaxserve.core.loading.draft_source import read_draft_source
from jaxserve.core.loading.model_worker import GenerationWorker
from jaxserve.core.runtime.compiling.compiler import Compiler
from jaxserve.ops import sharding
from jaxserve.text.tokenizer.tokenizer import Tokenizer

needs_gpu_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the gpu-compiler extra"
)
GRAPH = "kCommandBuffer"
CONTAINERS = (GRAPH, "kSequential", "kDynamicSliceFusion")
# The suite turns LLVM's optimisations off to compile faster for the CPU. A card's code is judged by
# its registers and spills, so it is compiled as it is when serving.
OPTIMISED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}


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
    "B200": Card("NVIDIA B200", 10, 0, 232_448, 148, 180),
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
    return sharding.make_mesh(topology.devices)


def shape_on(mesh, dims, dtype="int32"):
    return sharding.shape_on(mesh, dims, dtype)


@contextlib.contextmanager
def targeting(mesh):
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error reading persistent")  # no client can load it
        yield


def dump_options(folder):
    return {"xla_dump_to": str(folder), "xla_dump_emitter_re": "ptx"}


def compile_for(mesh, jitted, *args, dump_to=None):
    with targeting(mesh), jax.default_device(mesh.devices.flat[0]):  # Mosaic's target
        return jitted.lower(*args).compile(OPTIMISED | (dump_options(dump_to) if dump_to else {}))


class Traced(NamedTuple):
    """One program of an engine, lowered for the card."""

    name: str
    variant: object
    lowered: jax.stages.Lowered
    options: dict
    mesh: jax.sharding.Mesh

    @property
    def length(self):
        """Its bucket's tokens or nodes."""
        parts = [self.variant] if type(self.variant) is not tuple else self.variant
        lengths = [getattr(part, "num_tokens", part) for part in parts]
        return next((length for length in lengths if type(length) is int), None)

    @property
    def kind(self):
        """What sets it apart from other variants of its length."""
        parts = self.variant if type(self.variant) is tuple else ()
        return next((part for part in parts if isinstance(part, bool | enum.Enum)), None)

    def compile(self, folder):
        with targeting(self.mesh):
            executable = self.lowered.compile(OPTIMISED | self.options | dump_options(folder))
        thunks = max(folder.glob("*.thunk_sequence*.txt"))  # after the passes, if any changed it
        return Built(executable, thunks.read_text(), folder)


class Built(NamedTuple):
    executable: jax.stages.Compiled
    thunks: str
    dump: Path

    @property
    def outside_graphs(self):
        """The thunks that the host runs one by one."""
        return [kind for kind in re.findall(r"^\d+: (k\w+)", self.thunks, re.M) if kind != GRAPH]

    def num_calls(self, kernel_name):
        """Of one of our kernels, in either backend."""
        pattern = rf'custom-call\(.*custom_call_target="[^"]*(?:triton|mosaic).*[/"]{kernel_name}\b'
        return len(re.findall(pattern, self.executable.as_text()))

    @property
    def num_kernels(self):
        """Every thunk that does work on the card, copies included."""
        return sum(
            kind not in CONTAINERS for kind in re.findall(r"^\s*\d+: (k\w+)", self.thunks, re.M)
        )


class Tracer(Compiler):
    """It keeps each lowered program, and compiles none."""

    def __init__(self, *args):
        super().__init__(*args)
        self.traced = []

    def compile(self, program, variant, lowered):
        self.traced.append(Traced(program.name, variant, lowered, self.options(program), self.mesh))


def trace_engine(folder, model, card="H100", draft=None, is_wanted=lambda shape: True, **flags):
    """Warm-up's own pass over an engine with dummy weights -> its worker, and its programs."""

    def write(name, config):
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
        return str(folder / name)

    flags |= {"draft": write("draft", draft) if isinstance(draft, dict) else draft}
    config = EngineConfig(
        write("model", model), load_format="dummy", parallel_startup=False, **flags
    )
    mesh = mesh_of(CARDS[card], config.tensor_parallel_size)
    with (
        mock.patch.object(placement, "choose_devices", return_value=list(mesh.devices.flat)),
        mock.patch.object(placement, "Compiler", Tracer),
        mock.patch.object(
            capacity, "free_bytes", return_value=CARDS[card].memory_gib * 2**30 * 9 // 10
        ),
        targeting(mesh),
    ):
        checkpoint = read_checkpoint(Source(config.model))
        source = read_draft_source(config, checkpoint, Tokenizer(None))
        worker = GenerationWorker(checkpoint, source, None, placement.Placement(config))
        with worker.runner.compiler.ahead():
            for shape in filter(is_wanted, worker.warmup_shapes()):
                shape.launch()
    return worker, worker.runner.compiler.traced


def num_bytes(shapes):
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def spilled_bytes(dump, kernel_name):
    """What ptxas spills in each distinct dumped kernel whose name starts with that pattern."""
    ptxas = next(f for f in metadata.files("nvidia-cuda-nvcc-cu12") if f.name == "ptxas").locate()
    spills = []
    for path in dump.glob("*.ptx"):
        source = path.read_text()
        if entries := re.findall(rf"\.entry ((?:{kernel_name})\w*)", source):
            target = re.search(r"\.target (\w+)", source)[1]
            command = [ptxas, "-v", "-arch", target, "-e", ",".join(entries), path]
            command += ["-o", dump / "kernel.cubin"]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            spills += map(int, re.findall(r"(\d+) bytes spill stores", report))
    return spills
