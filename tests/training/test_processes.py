"""`Model.save` on parameters that are sharded over two real processes."""

import os
import socket
import subprocess
import sys

import numpy as np

from jaxserve import Model
from tests.helpers.serving import ROOT, TINY

PROGRAM = """
import sys
import jax
import numpy as np

port, rank, source, folder = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
from jaxserve import Model

model, params = Model.load(source)
mesh = jax.make_mesh((2,), ("fsdp",))

def spread(array, *axes):
    array, sharding = np.asarray(array) * 2, jax.NamedSharding(mesh, jax.P(*axes))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

sharded = {name: spread(x, *["fsdp"] * (x.ndim - 1)) for name, x in params.items()}
model.save(sharded, f"{folder}/sharded")
Model.load(f"{folder}/sharded")  # it is there for both
try:
    model.save(sharded, f"{folder}/sharded")
except OSError as error:
    print(error)
model.save({name: spread(x) for name, x in params.items()}, f"{folder}/copies")
"""


def test_all_gather_the_first_writes_and_all_hear_of_a_failure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    options = {
        "cwd": ROOT,
        "env": os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"},
    }
    commands = ([sys.executable, "-c", PROGRAM, port, rank, TINY, tmp_path] for rank in "01")
    processes = [
        subprocess.Popen(x, stdout=subprocess.PIPE, text=True, **options) for x in commands
    ]
    try:
        first, second = (process.communicate(timeout=180)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "exists; give a new or empty folder" in first
    assert "process 0 could not write" in second
    for folder in ("sharded", "copies"):
        saved = Model.load(tmp_path / folder)[1]
        for name, array in Model.load(TINY)[1].items():
            np.testing.assert_array_equal(saved[name], 2 * array)
