"""Programs: jitted functions that keep their executables, and can be compiled ahead on shapes."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered
from tqdm import tqdm

from jaxserve.config import EngineConfig
from jaxserve.core.runtime.hosts.replay import hosts_of
from jaxserve.errors import StartError
from jaxserve.ops.cpu.library import TARGETS, NativeKernelsError, num_threads
from jaxserve.ops.jax_settings import default_jax_settings
from jaxserve.ops.sharding import place, shape_on, sharding
from pallas_kernels.limits import NotInvariantError, OperandSizeError

logger = logging.getLogger(__name__)

MAX_THREADS = 16
_CAPTURED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
# XLA's options for CUDA graphs. Each gets the first of its values that the installed jaxlib knows.
GRAPH_OPTIONS: dict[str, list[Any]] = {
    # Under XLA's `vmm` allocator, temporaries keep their addresses. Their separate colour would do
    # the same under the default one, but aborts a launch unless XLA_FLAGS had it at start-up.
    "xla_gpu_command_buffer_update_mode": ["SKIP_TEMP"],
    # Short programs are graphs too, and loops run inside them, where the host reads no predicate.
    "xla_gpu_graph_min_graph_size": [1],
    "xla_gpu_enable_command_buffer": [f"{_CAPTURED},COLLECTIVES_KERNEL", _CAPTURED],
}
# When the KV pool fills the card, XLA would save bytes by recomputing RoPE in each layer.
GPU_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}
# XLA's own matmuls add a kernel to sum their splits, and each has to be tuned at a cold start.
CUBLAS_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
# XLA would share its tuning among the processes, and wait for one that finds the program in its
# cache or does not compile it at all.
ALONE_OPTIONS = {"xla_gpu_shard_autotuning": False}
# XLA would skip a rounding to bfloat16 inside a fusion, and its fusions vary with the batch.
INVARIANT_OPTIONS = {"xla_allow_excess_precision": False}
# The native kernels' threads spin between calls, so on two cores a fusion is slower for being
# split.
ONE_THREAD_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def startup_threads(config: EngineConfig) -> int:
    return min(os.cpu_count() or 1, MAX_THREADS) if config.parallel_startup else 1


Launch = Callable[[str, Compiled, tuple[Any, ...]], Any]


def _launch(name: str, executable: Compiled, arrays: tuple[Any, ...]) -> Any:
    return executable(*arrays)


class Compiler:
    """Compiles the programs of one engine, when first called or ahead on several threads."""

    def __init__(self, mesh: Mesh, config: EngineConfig, native: Future[bool] | None) -> None:
        """`native` is the build of the native kernels, if programs may call them."""
        self.mesh, self._native = mesh, native
        self.hosts = hosts_of(mesh)
        self.upload = self.hosts.share(
            functools.partial(place, mesh=mesh), 0
        )  # whole, to each device
        self.reuses_graphs = config.graph_reuse
        self._uses_cublas = config.cublas_matmuls
        self._is_invariant = config.batch_invariant and not native
        self.launch: Launch = _launch  # a benchmark may put its own in this one's place
        self._num_threads = startup_threads(config)
        self._threads: ThreadPoolExecutor | None = None
        self._queued: list[Future[None]] = []
        self._last: list[Callable[[], None]] = []
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()

    @property
    def is_ahead(self) -> bool:
        return self._threads is not None

    @contextlib.contextmanager
    def ahead(self) -> Iterator[None]:
        """A context in which calling a program only queues its compilation, and returns shapes.

        Leaving it waits for the compilations.
        """
        self._threads = threads = ThreadPoolExecutor(self._num_threads, "compiler")
        try:
            yield
            self._queued += map(threads.submit, self._last)
            done, total = as_completed(self._queued), len(self._queued)
            for future in tqdm(done, "Compiling", total, leave=False, unit="program", disable=None):
                future.result()
        finally:
            self._threads, self._queued, self._last = None, [], []
            threads.shutdown(cancel_futures=True)

    def wait_for_kernels(self) -> None:
        if self._native and not self._native.result():
            raise NativeKernelsError

    def lower(self, jitted: Any, *args: Any) -> Lowered:
        device = self.mesh.local_devices[0]
        # Mosaic makes code for the default device, whichever one the program will run on.
        with jax.default_device(device) if device.platform == "gpu" else contextlib.nullcontext():
            try:
                return jitted.lower(*args)
            except OperandSizeError as error:
                remedy = "use another --tensor-parallel-size, or --gpu-kernels mosaic on jax 0.12.1"
                raise StartError(f"{error}; {remedy}") from error
            except NotInvariantError as error:
                remedy = "use --dtype bfloat16 or --gpu-kernels triton"
                raise StartError(f"--batch-invariant: {error}; {remedy}") from error

    def queue(self, work: Callable[[], None], lowered: Lowered) -> None:
        """Queue a compilation. One that must wait for the native kernels goes after the others."""
        assert self._threads
        if self._needs_unbuilt_kernels(lowered):
            self._last.append(work)
        else:
            self._queued.append(self._threads.submit(work))

    def compile(self, program: "Program", variant: Hashable, lowered: Lowered) -> Compiled:
        if self._needs_unbuilt_kernels(lowered):
            self.wait_for_kernels()
        logger.debug("Compiling %s for %s", program.name, variant)
        with default_jax_settings():
            return lowered.compile(self.options(program) or None)

    def _needs_unbuilt_kernels(self, lowered: Lowered) -> bool:
        if self._native is None or (self._native.done() and self._native.result()):
            return False
        text = lowered.as_text()
        return any(target in text for target in TARGETS)

    def options(self, program: "Program") -> dict[str, Any]:
        rounding = INVARIANT_OPTIONS if self._is_invariant else {}
        if self.mesh.devices.flat[0].platform == "cpu":
            is_crowded = self._native and program.name == "forward" and num_threads() <= 2
            return ONE_THREAD_OPTIONS if is_crowded else rounding
        graphs = _graph_options(self.mesh) if program.is_graph and self.reuses_graphs else {}
        tuning = ALONE_OPTIONS if jax.distributed.is_initialized() else {}
        matmuls = CUBLAS_OPTIONS if self._uses_cublas else {}
        return GPU_OPTIONS | rounding | graphs | tuning | matmuls


@functools.cache
def _graph_options(mesh: Mesh) -> dict[str, Any]:
    """Those of GRAPH_OPTIONS that the installed jaxlib accepts."""
    probe, accepted = jax.jit(jnp.negative).lower(shape_on(mesh, (), jnp.int32)), {}
    for name, values in GRAPH_OPTIONS.items():
        for value in values:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                probe.compile({name: value})
                accepted[name] = value
                break
    return accepted


class Program:
    """A jitted `function(*fixed, variant, *arrays)`, with one executable for each variant.

    It is called with all but `fixed`. The variant is static, and must determine the shapes of the
    arrays. Outputs have pinned shardings, so that state which comes back fits the executable.
    `donate` holds indices into `arrays`.
    """

    def __init__(
        self,
        compiler: Compiler,
        function: Callable[..., Any],
        *fixed: Hashable,
        donate: tuple[int, ...] = (),
        outputs: Any = None,
        is_graph: bool = True,
    ) -> None:
        """`is_graph` asks for the options that suit a CUDA graph."""
        self.name, self.is_graph = function.__name__, is_graph
        self._compiler, self._fixed, first = compiler, fixed, len(fixed) + 1
        self._jitted = jax.jit(
            function,
            static_argnums=range(first),
            donate_argnums=[first + index for index in donate],
            out_shardings=outputs or sharding(compiler.mesh),
            keep_unused=bool(donate),  # or a buffer that is only written would not be reused
        )
        self._executables: dict[Hashable, Compiled] = {}
        self._launches: dict[Hashable, Callable[..., Any]] = {}
        self._results: dict[Hashable, Any] = {}
        compiler.programs.add(self)

    def __call__(self, variant: Hashable, *arrays: Any) -> Any:
        if self._compiler.is_ahead:
            return self.prepare(variant, *arrays)
        if variant not in self._executables:
            self.prepare(variant, *arrays)
        return self._launches[variant](*arrays)

    def prepare(self, variant: Hashable, *arrays: Any) -> Any:
        """Compile, now or ahead, without running. Returns the shapes of the results."""
        if variant not in self._results:
            compiler, name, executables = self._compiler, self.name, self._executables
            lowered = compiler.lower(self._jitted, *self._fixed, variant, *arrays)

            def compile_it() -> None:
                executables[variant] = compiler.compile(self, variant, lowered)

            def launch(*arrays: Any) -> Any:
                return compiler.launch(name, executables[variant], arrays)

            self._launches[variant] = compiler.hosts.share(launch, *arrays)
            compiler.queue(compile_it, lowered) if compiler.is_ahead else compile_it()
            self._results[variant] = lowered.out_info
        return self._results[variant]

    def forget(self) -> None:
        """Drop the executables, for when the arrays' shapes or dtypes have changed."""
        self._executables.clear()
        self._results.clear()


class Stage:
    """One part of a model as a program of its own: (params, *inputs) -> outputs."""

    def __init__(self, compiler: Compiler, module: nn.Module) -> None:
        self._program = Program(compiler, _applier(type(module).__name__), module)

    def __call__(self, *args: Any) -> Any:
        return self._program(types_of(args), *args)

    def compile_only(self, *args: Any) -> Any:
        """Compile and return the results' shapes, for inputs that would take long to run."""
        return self._program.prepare(types_of(args), *args)


Call = Callable[..., Any]  # `operator.call`, or `Stage.compile_only` in its place


@functools.cache
def _applier(name: str) -> Callable[..., Any]:
    def apply(module: nn.Module, _: Hashable, params: Any, *inputs: Any) -> Any:
        return module.apply({"params": params}, *inputs)

    apply.__name__ = name  # for traces
    return apply


def types_of(tree: Any) -> Any:
    """A tree's structure, and each array's shape and dtype: all that a program depends on."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
