"""Update the model's weights from a caller's arrays, copying from device to device.

Each parameter has a small program that checks, joins, casts and lays out its tensors. One that is
joined from several has a second, which keeps the old rows of the tensors that were not given.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.checkpoint.configs.vision import Vision
from jaxserve.checkpoint.expert_tensors import stacked_name
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.quantisation.rounding import kind_for, quantise
from jaxserve.checkpoint.source import read_config
from jaxserve.checkpoint.tensors import IN_TOWER, Named
from jaxserve.checkpoint.weight_tree import (
    Layout,
    Pieces,
    WeightTree,
    checked_floats,
    published_layout,
)
from jaxserve.core.loading.params import Maker, read_floats
from jaxserve.core.loading.placement import Placement, with_tower
from jaxserve.core.runtime.compiling.compiler import Program, types_of
from jaxserve.errors import StartError
from jaxserve.models.weight_maps.decoder_map import (
    check_unused_tensors,
    decoder_weights,
    embedding_name,
    head_name,
    settle_tying,
    text_prefix,
    unused_tensors,
)
from jaxserve.models.weight_maps.weight import Params, Weight
from jaxserve.ops.matrices import Panels
from jaxserve.ops.quantised_matrix import QuantisedPanels
from jaxserve.ops.sharding import place, shape_on, sharding
from pallas_kernels.matmul.quantised import Quantised

logger = logging.getLogger(__name__)

PREPARED_DTYPES = np.dtype(np.float32), np.dtype(jnp.bfloat16)


class Change(NamedTuple):
    """The new tensors for one parameter. They may be only some of those that it is made of."""

    weight: Weight
    layouts: list[Layout]  # of each source
    arrays: dict[str, Any]  # by their names in the tree

    @property
    def is_given(self) -> list[np.ndarray]:
        """For each source, which of its pieces are among `arrays`."""
        return [np.array([name in self.arrays for name in each.shapes]) for each in self.layouts]

    @property
    def is_whole(self) -> bool:
        return all(map(np.all, self.is_given))

    @property
    def dtype(self) -> np.dtype:
        dtype = next(iter(self.arrays.values())).dtype
        return np.dtype(np.float32) if dtype == np.float64 else dtype


class Updater:
    """Makes new parameters from a tree of tensors, and never changes the old ones.

    A tree that does not fit the model raises a ValueError.
    """

    def __init__(
        self, placement: Placement, arch: Architecture, vision: Vision | None, stored: Named
    ) -> None:
        """`stored` is the checkpoint's tensors."""
        self._placement, self._arch, self._vision, self._stored = placement, arch, vision, stored
        self._storage, self._mesh = placement.storage(arch), placement.mesh
        self._programs: dict[Any, Program] = {}
        self._same = self._program(_are_equal)
        self._send = placement.compiler.hosts.share(functools.partial(_replicated, self._mesh), 0)

    def prepare(self, params: Params) -> None:
        """Compile for trees in the checkpoint's layout, so that no update has to."""
        flat, names = traverse_util.flatten_dict(params, sep="/"), self._stored.names()
        inputs_first = self._arch.names.alternates_gates
        with self._placement.compiler.ahead():
            for weight in self._weights(self._stored):
                layouts = [
                    published_layout(*source, names, inputs_first)
                    for source in weight.sources.items()
                ]
                for dtype in PREPARED_DTYPES:
                    shapes = {
                        n: shape_on(self._mesh, s, dtype)
                        for x in layouts
                        for n, s in x.shapes.items()
                    }
                    change, old = Change(weight, layouts, shapes), flat[weight.path]
                    old = old if dtype == jnp.bfloat16 else self._widened_shapes(old)
                    self._make(change, old, shapes)
                    if len(shapes) > 1 and self._can_merge(change, old, shapes):
                        self._make(change, old, shapes, merges=True)
                    if weight.path == "head" and self._arch.tied_head:
                        self._are_equal(*[*shapes.values()] * 2)

    def read_folder(self, folder: Path, served: Architecture) -> dict[str, np.ndarray]:
        """All tensors of a checkpoint, by name. One of another architecture is a StartError."""
        if not folder.is_dir():
            raise StartError(f"{folder} is not a folder")
        arch, tensors = read_architecture(read_config(folder, required=True)), open_tensors(folder)
        arch = dataclasses.replace(settle_tying(arch, tensors), quantisation=served.quantisation)
        for name in (name for name, value in vars(arch).items() if value != vars(served)[name]):
            raise StartError(f"{folder} differs from the served model in its {name}")
        check_unused_tensors(weights := self._weights(tensors), tensors)
        sources = dict(source for weight in weights for source in weight.sources.items())
        read = (read_floats(arch, tensors, *source) for source in sources.items())
        return {name: array for arrays in read for name, array in arrays.items()}

    def read(self, new_weights: Any) -> list[Change]:
        """Match a tree's tensors to parameters, and check every name, shape and dtype."""
        tree = WeightTree(new_weights, self._arch.names.alternates_gates)
        weights, changes, is_complete = self._weights(tree), [], True
        for weight in weights:
            layouts = [tree.layout(*source) for source in weight.sources.items()]
            shapes = (each for layout in layouts for each in layout.shapes.items())
            arrays = {
                n: checked_floats(n, tree.arrays[n], s) for n, s in shapes if n in tree.arrays
            }
            change = Change(weight, layouts, arrays)
            changes += [change] if arrays else []
            is_complete &= change.is_whole or weight.path.startswith("vision/")
        self._check_names(tree, weights, changes, is_complete)
        if self._arch.tied_head and head_name(tree) in tree.arrays:
            self._check_tying(tree)
        if not changes:
            raise ValueError("the tree has no tensor of this model")
        return changes

    def updated(self, params: Params, changes: list[Change]) -> Params:
        """New parameters, with the changes applied."""
        flat = traverse_util.flatten_dict(params, sep="/")
        pairs = ((flat[change.weight.path], change) for change in changes)
        if any(
            _is_compact(old) and x.dtype != jnp.bfloat16
            for old, c in pairs
            for x in c.arrays.values()
        ):
            logger.info("Widening the weights to float32; with dtype='float32' they start so")
            whole = {change.weight.path for change in changes if change.is_whole}
            for path in (path for path, old in flat.items() if _is_compact(old)):
                flat[path] = (self._widened_shapes if path in whole else _widen)(flat[path])
        for change in changes:
            flat[change.weight.path] = self._apply(change, flat[change.weight.path])
        return traverse_util.unflatten_dict(flat, sep="/")

    def _weights(self, named: Named) -> list[Weight]:
        return with_tower(decoder_weights(self._arch, named), self._vision, named)

    def _check_names(
        self, tree: WeightTree, weights: list[Weight], changes: list[Change], is_complete: bool
    ) -> None:
        """Refuse tensors that this model does not have.

        Beside a whole model, a tree may hold other modules, such as a value head, which are left
        out.
        """
        spare = unused_tensors(self._weights(self._stored), self._stored)
        unknown = unused_tensors(weights, tree) - spare
        wrong = unknown.union(*(weight.sources for weight in weights))
        unmatched = tree.arrays.keys() - {name for change in changes for name in change.arrays}
        prefix, ignored = text_prefix(tree), []
        text_names = (
            name for weight in weights for name in weight.sources if name.startswith(prefix)
        )
        modules = {
            prefix + name.removeprefix(prefix).partition(".")[0] + "." for name in text_names
        }
        in_tower = (name for x in weights if x.path.startswith("vision/") for name in x.sources)
        tower_modules = tuple(
            {name[: match.end()] for name in in_tower if (match := IN_TOWER.search(name))}
        )
        for name in sorted(unmatched):
            is_tower = name.startswith(tower_modules)
            if is_tower or stacked_name(name) in wrong:
                is_inside = name.startswith((*modules,)) or self._changes_logits(tree, name)
                if not is_complete or is_tower or is_inside:
                    raise ValueError(f"this model has no tensor {name}")
                ignored.append(name)
        if ignored:
            logger.info(
                "Leaving out %d tensors of other modules: %r, ...", len(ignored), ignored[0]
            )

    def _changes_logits(self, tree: WeightTree, name: str) -> bool:
        """Whether a tensor outside the model's modules would change its logits.

        An adapter's tensors and a bias of the head would.
        """
        is_bias = name == head_name(tree).replace(".weight", ".bias")
        is_bias = is_bias and np.shape(tree.arrays[name]) == (self._arch.vocab_size,)
        return is_bias or "lora_" in name.lower()

    def _check_tying(self, tree: WeightTree) -> None:
        names = head_name(tree), embedding_name(tree)
        if names[1] not in tree.arrays:
            raise ValueError(f"{names[0]} is tied to {names[1]}, so give that one")
        table = self._arch.vocab_size, self._arch.hidden_size
        if not self._are_equal(*(self._send(*tree.pieces(name, table).arrays) for name in names)):
            raise ValueError(f"{names[0]} differs from the embedding, to which it is tied")

    def _are_equal(self, *pair: Any) -> Any:
        return self._same(types_of(pair), *pair)

    def _apply(self, change: Change, old: Any) -> Any:
        shapes = [each for layout in change.layouts for each in layout.shapes.items()]
        sent = {
            name: self._send(
                change.arrays[name] if name in change.arrays else np.zeros(shape, change.dtype),
            )
            for name, shape in shapes
        }
        if not (change.is_whole or self._can_merge(change, old, sent)):
            together = ", ".join(change.weight.sources)
            raise ValueError(
                f"the checkpoint has {together} quantised, so give all of them at once"
            )
        param, is_finite = self._make(change, old, sent, merges=not change.is_whole)
        for name, is_sound in zip(sent, np.asarray(is_finite), strict=True):
            if not is_sound:
                raise ValueError(f"tensor {name} holds a NaN or an infinity")
        return jax.block_until_ready(param)  # after which the caller may change its arrays

    def _recipe(
        self, change: Change, old: Any, arrays: dict[str, Any]
    ) -> tuple["_Recipe", list[Pieces]]:
        weight, placement = change.weight, self._placement
        asked = (
            placement.config.quantization if _has_quantised(old) else placement.rounding(self._arch)
        )
        maker = self._storage._replace(is_compact=_is_compact(old)).maker(weight)
        kinds = tuple(kind_for(*each, asked) for each in weight.sources.items())
        pieces = [Pieces([arrays[name] for name in x.shapes], x.form) for x in change.layouts]
        return _Recipe(maker, kinds, types_of(pieces)), pieces

    def _can_merge(self, change: Change, old: Any, arrays: dict[str, Any]) -> bool:
        """Whether the new parameter has the old one's types, so that their rows can be mixed."""
        return types_of(_result_shapes(self._recipe(change, old, arrays)[0])) == types_of(old)

    def _make(
        self, change: Change, old: Any, arrays: dict[str, Any], *, merges: bool = False
    ) -> Any:
        recipe, pieces = self._recipe(change, old, arrays)
        if (key := (recipe, merges)) not in self._programs:
            outputs = (
                jax.tree.map(lambda x: x.sharding, _result_shapes(recipe)),
                sharding(self._mesh),
            )
            self._programs[key] = self._program(_remake, recipe, outputs=outputs)
        return self._programs[key](None, pieces, (old, change.is_given) if merges else None)

    def _program(self, *args: Any, **options: Any) -> Program:
        program = Program(compiler := self._placement.compiler, *args, is_graph=False, **options)
        compiler.programs.discard(program)  # it stays valid when the model's are compiled again
        return program

    def _widened_shapes(self, param: Any) -> Any:
        shapes = jax.eval_shape(_widen, param) if _is_compact(param) else None
        return jax.tree.map(lambda x: shape_on(self._mesh, x.shape, x.dtype), shapes) or param


class _Recipe(NamedTuple):
    """How one parameter is made from its pieces. It is the key of the program that does so."""

    maker: Maker
    kinds: tuple[str | None, ...]  # that each source is quantised to
    types: Any  # of the pieces

    def tensors(self, pieces: list[Pieces]) -> Iterator[Any]:
        for source_pieces, kind in zip(pieces, self.kinds, strict=True):
            whole = source_pieces.whole()
            yield _quantised(kind, whole) if kind else whole


def _quantised(kind: str, matrix: Array) -> Any:
    rows = quantise(kind, matrix.reshape(-1, matrix.shape[-1]))
    return jax.tree.map(lambda x: x.reshape(*matrix.shape[:-1], -1), rows)


@functools.lru_cache(256)
def _result_shapes(recipe: _Recipe) -> Any:
    structure, leaves = recipe.types
    pieces = structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in leaves)
    return recipe.maker.placed(
        jax.eval_shape(lambda traced: recipe.maker(*recipe.tensors(traced)), pieces)
    )


def _remake(recipe: _Recipe, _: None, pieces: list[Pieces], kept: Any) -> tuple[Any, Array]:
    """Make a parameter from its pieces, and say which of them are finite.

    `kept`, for a partial update, is the old parameter and which pieces are given.
    """
    tensors = [*recipe.tensors(pieces)]
    param = recipe.maker(*tensors)
    if kept:
        old, is_given = kept
        # A maker only moves whole rows, so marks on them end up where their values do.
        marks = recipe.maker(*map(_marked, tensors, is_given))
        param = jax.tree.map(
            lambda mark, new, old: jnp.where(mark != 0, new, old), marks, param, old
        )
    return param, jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(pieces)])


def _marked(tensor: Any, is_given: Array) -> Any:
    """An array like `tensor`, with ones where it was given. is_given: bool[1], or [experts]."""

    def mark(array: Array) -> Array:
        flags = is_given.reshape(-1, *[1] * (array.ndim - 1))
        return jnp.broadcast_to(flags, array.shape).astype(array.dtype)

    return jax.tree.map(mark, tensor)


def _are_equal(_: Any, first: Array, second: Array) -> Array:
    return jnp.array_equal(first, second, equal_nan=True)


def _replicated(mesh: Mesh, array: Any) -> Array:
    """A whole copy of the array on each of the engine's devices."""
    if not isinstance(array, Array):
        return place(array.astype(np.float32) if array.dtype == np.float64 else array, mesh)
    source = array.sharding
    # `device_put` alone would gather the shards by way of the host.
    if isinstance(source, NamedSharding) and not source.is_fully_replicated:
        with jax.enable_x64(array.dtype == np.float64):
            array = _gatherer(NamedSharding(source.mesh, PartitionSpec()))(array)
    array = array.addressable_data(0) if array.is_fully_replicated else array
    if array.dtype == np.float64:
        with jax.enable_x64(True):
            array = array.astype(np.float32)
    return place(array, mesh)


@functools.lru_cache(16)
def _gatherer(whole: NamedSharding) -> Any:
    return jax.jit(lambda array: array, out_shardings=whole)


def _has_quantised(param: Any) -> bool:
    def is_quantised(node: Any) -> bool:
        return isinstance(node, Quantised | QuantisedPanels)

    return any(map(is_quantised, jax.tree.leaves(param, is_quantised)))


def _are_compact_panels(node: Any) -> bool:
    return isinstance(node, Panels) and node.is_compact


def _is_compact(param: Any) -> bool:
    """Whether it holds bfloat16 and computes in float32."""
    return any(map(_are_compact_panels, jax.tree.leaves(param, _are_compact_panels)))


@jax.jit
def _widen(param: Any) -> Any:
    return jax.tree.map(
        lambda x: x.widened() if _are_compact_panels(x) else x, param, is_leaf=_are_compact_panels
    )
