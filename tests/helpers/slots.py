"""Requests' slots as the real admission writes them."""

import jax
import numpy as np

from jaxserve.config import Limits
from jaxserve.core.runtime.hosts.replay import Hosts
from jaxserve.core.runtime.model_state import allocator, slot_shapes
from jaxserve.core.runtime.sampler.slot_init import AdmissionShape, Admitted, admit
from jaxserve.ops.matrices import Dense
from jaxserve.ops.operations import Operations
from jaxserve.ops.sharding import make_mesh

PLAIN = Operations(make_mesh(jax.devices()[:1]), np.dtype("float32"), Dense)


def admitted_slots(requests, vocab_size, output_ids=()):
    limits = Limits(99, len(requests), len(requests), 1)
    shape, slots = (
        AdmissionShape(limits, vocab_size),
        allocator(Hosts(), slot_shapes(vocab_size, limits, PLAIN.mesh))(),
    )
    for packed in shape.pack([Admitted(*pair, output_ids) for pair in enumerate(requests)])[1]:
        slots = jax.jit(admit, static_argnums=(0, 1, 2))(PLAIN, shape, None, slots, packed)
    return slots
