"""Load a checkpoint's tensors as parameters on the device.

A tensor is read once and sent as the file has it. A small program on the device then joins, casts
and lays it out. The shapes of the results are known beforehand, so that the model's programs can be
compiled while its weights are read. `Storage` chooses each parameter's form, and `PendingParams`
does the loading.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxserve.checkpoint import own_rows
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.quantisation.repacking import Reordered
from jaxserve.checkpoint.tensors import Shape, Tensors
from jaxserve.checkpoint.weight_tree import published_layout
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import check_unused_tensors
from jaxserve.models.weight_maps.weight import Arrange, Params, Weight
from jaxserve.ops.cpu import library
from jaxserve.ops.expert_weights import ExpertWeights, GroupedMultiply, multiply_natively
from jaxserve.ops.jax_settings import default_jax_settings
from jaxserve.ops.matrices import FloatMatrix, Matrix, Panels, rounded
from jaxserve.ops.quantised_matrix import JoinedMatrix, KernelMatrix, Multiply, QuantisedPanels
from jaxserve.ops.sharding import place, shape_on
from pallas_kernels.matmul.quantised import Quantised, dequantise
from pallas_kernels.matmul.reference import grouped_matmul_xla

# Values that are loaded at once, unless one parameter has more. Each is held some three times.
MAX_LOADING_VALUES = 2**27


class Storage(NamedTuple):
    """Chooses how a parameter is held on the device, from the tensors that it is made of.

    Its `as_` methods run on the device, and take tensors as `Tensors` gives them.
    """

    mesh: Any  # None in a caller's own program, which has no quantised matrices
    dtype: np.dtype
    matrix: type[FloatMatrix]
    is_compact: bool = False
    multiply: Multiply = Multiply()
    multiply_groups: GroupedMultiply = grouped_matmul_xla
    rounds_inputs: bool = False  # whether the native kernel may, for integer dot products
    multiplies_floats: bool = False  # whether `multiply` takes float matrices too

    def maker(self, weight: Weight) -> "Maker":
        kinds: dict[str, Callable[..., Any]] = {
            "weight": Storage.as_matrix,
            "head": Storage.as_matrix,
            "embedding": Storage.as_table,
            "matrices": Storage.as_experts,
            "head_matrices": Storage.as_head_matrices,
        }
        storage = self._replace(dtype=np.dtype(np.float32)) if weight.is_exact else self
        method = kinds.get(weight.path.rpartition("/")[2], Storage.as_array)
        return Maker(method, storage, weight.arrange, weight.split_axis)

    def as_array(self, tensors: tuple[Any, ...], arrange: Arrange, _: int | None) -> Array:
        return rounded(arrange(*map(widened, tensors)), self.dtype)

    def as_table(self, tensors: tuple[Any, ...], arrange: Arrange, axis: int | None) -> Any:
        """An embedding table. Only its rows are read, so it keeps the checkpoint's layout."""
        if isinstance(table := tensors[0], Quantised):
            return KernelMatrix.of(table, self._activation_dtype, self.multiply, self.mesh, axis)
        return self.as_array(tensors, arrange, axis)

    def as_matrix(self, tensors: tuple[Any, ...], arrange: Arrange, axis: int | None) -> Matrix:
        if all(isinstance(tensor, Array) for tensor in tensors):
            floats = arrange(*tensors)
            if self.multiplies_floats:
                floats = floats.astype(self.dtype)
                return KernelMatrix.of(floats, self.dtype, self.multiply, self.mesh, axis)
            return self.matrix.of(floats, self.dtype, is_compact=self.is_compact)
        if isinstance(tensors[0], Quantised) and all(
            _form(t) == _form(tensors[0]) for t in tensors
        ):
            joined = jax.tree.map(arrange, *tensors)  # whole rows move, so they stay quantised
            if issubclass(self.matrix, Panels) and library.load_quantised():
                return QuantisedPanels.of(joined, is_exact=not self.rounds_inputs)
            return KernelMatrix.of(joined, self.dtype, self.multiply, self.mesh, axis)
        pairs = [t if isinstance(t, Reordered) else (t, None) for t in tensors]
        parts = [self.as_matrix((part,), jnp.asarray, axis and min(axis, 0)) for part, _ in pairs]
        return JoinedMatrix(parts, [order for _, order in pairs], arrange)

    def as_experts(
        self, tensors: tuple[Any, ...], arrange: Arrange, _: int | None
    ) -> ExpertWeights:
        """A layer's expert weights. With several tensors, `arrange` only joins their outputs."""
        pairs = [t if isinstance(t, Reordered) else (t, None) for t in tensors]
        parts, orders = map(list, zip(*pairs, strict=True))
        is_alike = all(_form(t) == _form(parts[0]) for t in tensors)
        if is_alike or len(parts) == 1:
            parts, orders = [jax.tree.map(arrange, *parts)], orders[:1]
        is_quantised = any(isinstance(part, Quantised) for part in parts)
        if issubclass(self.matrix, Panels) and (not is_quantised or library.load_quantised()):
            as_matrices = jax.vmap(lambda expert: self.as_matrix((expert,), jnp.asarray, None))
            return ExpertWeights([*map(as_matrices, parts)], orders, multiply_natively, jnp.float32)
        parts = [part if isinstance(part, Quantised) else part.astype(self.dtype) for part in parts]
        return ExpertWeights(parts, orders, self.multiply_groups, self._activation_dtype)

    def as_head_matrices(
        self, tensors: tuple[Any, ...], arrange: Arrange, axis: int | None
    ) -> ExpertWeights:
        """One matrix for each head. `arrange` may transpose them, so they cannot stay quantised."""
        return self.as_experts((arrange(*map(widened, tensors)),), jnp.asarray, axis)

    @property
    def _activation_dtype(self) -> DTypeLike:
        return self.matrix.activation_dtype(self.dtype)


class Maker(NamedTuple):
    """Makes a parameter from its tensors. Weights that are alike have equal makers."""

    method: Callable[..., Any]
    storage: Storage
    arrange: Arrange
    split_axis: int | None

    def __call__(self, *tensors: Any) -> Any:
        return self.method(self.storage, tensors, self.arrange, self.split_axis)

    def placed(self, shapes: Any) -> Any:
        """Add shardings to the shapes of a parameter."""
        mesh, axis = self.storage.mesh, self.split_axis
        if isinstance(shapes, Matrix):
            return shapes.on_mesh(mesh, axis)
        return jax.tree.map(lambda x: shape_on(mesh, x.shape, x.dtype, axis), shapes)


class PendingParams:
    """Parameters that are not loaded yet. Every tensor's name, shape and dtype has been checked."""

    def __init__(self, weights: Iterable[Weight], tensors: Tensors, storage: Storage) -> None:
        self._weights, self._tensors, self._storage = list(weights), tensors, storage
        self._builders = {weight.path: self._builder(weight) for weight in self._weights}
        self.shapes = _tree({path: shapes for path, (_, shapes) in self._builders.items()})
        self._dispatching = threading.Lock()  # all devices must get their programs in one order
        self._is_cancelled = False
        self._changed, self._room = threading.Condition(), MAX_LOADING_VALUES
        check_unused_tensors(self._weights, tensors)

    def load(self, num_threads: int) -> Params:
        """Load every parameter. The host holds only a few at a time, never the whole model."""
        with ThreadPoolExecutor(num_threads, "weights") as threads:
            params = threads.map(self._load, self._weights)
            bar = tqdm(params, "Loading weights", len(self._weights), leave=False, disable=None)
            try:
                return _tree(dict(zip(self._builders, bar, strict=True)))
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                raise StartError(f"there is too little memory for the weights: {error}") from error

    def cancel(self) -> None:
        """Make a `load` on another thread end soon."""
        self._is_cancelled = True

    def _builder(self, weight: Weight) -> tuple[Any, Any]:
        sources = tuple(self._tensors.describe(*source) for source in weight.sources.items())
        return _builder(self._storage.maker(weight), sources)

    @default_jax_settings()
    def _load(self, weight: Weight) -> Any:
        with self._room_for(sum(map(math.prod, weight.sources.values()))):
            if self._is_cancelled:
                raise StartError("loading was cancelled")
            sources = [self._upload(*each, weight.split_axis) for each in weight.sources.items()]
            with self._dispatching:
                param = self._builders[weight.path][0](*sources)
            return jax.block_until_ready(param)

    def _upload(self, name: str, shape: Shape, split_axis: int | None) -> Any:
        """Put a tensor on the devices. Each of several hosts reads only its run of the rows.

        If the parameter is split in another way, its builder exchanges the parts among them.
        """
        mesh, part = self._storage.mesh, None
        axis = split_axis and min(split_axis, 0)  # a tensor has outputs first
        if mesh.is_multi_process and len(shape) > 1 and shape[0] % mesh.size == 0:
            axis, first = 0, [*mesh.devices].index(mesh.local_devices[0])
            part = Fraction(first, mesh.size), Fraction(first + len(mesh.local_devices), mesh.size)
        with own_rows.reading(part):
            tensor = self._tensors.read(name, shape)
        return jax.tree.map(functools.partial(place, mesh=mesh, split_axis=axis), tensor)

    @contextlib.contextmanager
    def _room_for(self, num_values: int) -> Iterator[None]:
        """Wait until `num_values` more fit within MAX_LOADING_VALUES, and reserve them."""
        num_values = min(num_values, MAX_LOADING_VALUES)
        with self._changed:
            self._changed.wait_for(lambda: num_values <= self._room)
            self._room -= num_values
        try:
            yield
        finally:
            with self._changed:
                self._room += num_values
                self._changed.notify_all()


def _form(tensor: Any) -> Any:
    """What tensors must have in common to be joined: all but their numbers of rows."""
    return jax.tree.structure(tensor), [(x.shape[1:], x.dtype) for x in jax.tree.leaves(tensor)]


def widened(tensor: Any) -> Array:
    """A tensor as plain floats, dequantised and with its columns in their original order."""
    if isinstance(tensor, Reordered):
        return widened(tensor.matrix)[:, jnp.argsort(tensor.order)]
    return dequantise(tensor) if isinstance(tensor, Quantised) else tensor


def read_floats(
    arch: Architecture, tensors: Tensors, name: str, shape: Shape
) -> dict[str, np.ndarray]:
    """One tensor of the weight map, widened if it is quantised, under its published names."""
    layout = published_layout(name, shape, tensors.names(), arch.names.alternates_gates)
    return layout.cut(np.asarray(widened(tensors.read(name, shape))))


@functools.lru_cache(256)
def _builder(maker: Maker, sources: Any) -> tuple[Any, Any]:
    """The program that makes a parameter from its tensors, and the shapes of its result."""

    def make_parameter(*tensors: Any) -> Any:
        return maker(*tensors)

    shapes = maker.placed(jax.eval_shape(make_parameter, *sources))
    return jax.jit(make_parameter, out_shardings=jax.tree.map(lambda x: x.sharding, shapes)), shapes


def _tree(by_path: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(by_path, sep="/")
