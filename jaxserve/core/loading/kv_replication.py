"""Fit a model's heads to a mesh. With fewer KV heads than devices, each is repeated."""

from dataclasses import replace

from jaxserve.checkpoint.configs.records import Architecture, Attention, Mixer, ShortConv
from jaxserve.errors import StartError


def replicate_kv_heads(arch: Architecture, num_devices: int) -> Architecture:
    """An equivalent architecture whose heads divide evenly among the devices."""
    heads = {_heads(layer.mixer) for layer in arch.layers}

    def fits(size: int) -> bool:
        return all(keys % size == 0 or size % keys == 0 == total % size for keys, total in heads)

    if not fits(num_devices):
        sizes = filter(fits, range(1, max(total for _, total in heads) + 1))
        raise StartError(
            f"--tensor-parallel-size {num_devices} does not divide this model's heads; "
            f"use one of {', '.join(map(str, sizes))}"
        )
    layers = (replace(layer, mixer=_replicated(layer.mixer, num_devices)) for layer in arch.layers)
    return replace(arch, layers=tuple(layers))


def _heads(mixer: Mixer) -> tuple[int, int]:
    """The number of heads that have keys, and the number of all heads."""
    if isinstance(mixer, ShortConv):  # each channel stands alone
        return mixer.width, mixer.width
    keys = mixer.num_kv_heads if isinstance(mixer, Attention) else mixer.num_key_heads
    return keys, keys * mixer.group


def _replicated(mixer: Mixer, num_devices: int) -> Mixer:
    if isinstance(mixer, ShortConv):
        return replace(mixer, num_parts=num_devices)
    if (copies := num_devices // _heads(mixer)[0]) < 2:
        return mixer
    if isinstance(mixer, Attention):
        return replace(mixer, num_kv_heads=num_devices, kv_copies=copies)
    return replace(mixer, num_key_heads=num_devices, group=mixer.group // copies, key_copies=copies)
