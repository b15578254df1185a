"""What a block drafter makes of its target's embedding and head, and of its own mask embedding."""

import io
import json
import pickle
import shutil
import struct
import zipfile
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.checkpoint.configs.block import read_block_architecture
from jaxserve.checkpoint.configs.families import read_architecture
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.source import Source
from jaxserve.errors import StartError
from jaxserve.models.drafters.block import BlockLayers
from jaxserve.models.weight_maps.drafter_map import block_weights
from jaxserve.offline.convert import convert
from jaxserve.ops.matrices import Dense
from jaxserve.ops.operations import Operations
from tests.helpers.serving import TINY

DFLASH, MASK_ID = TINY.parent / "tiny-dflash", 543
CONFIG = json.loads((DFLASH / "config.json").read_bytes())
TARGET = read_architecture(json.loads((TINY / "config.json").read_bytes()))
TABLE = np.random.default_rng(0).normal(size=(576, 64)).astype(np.float32)
ROW = np.arange(64, dtype=np.float32)


def call(method, inputs, drafter_params=(), **keys):
    """Beside a target that scales its embedding and caps its logits, as Gemma does."""
    target = replace(TARGET, embedding_scale=8.0, logit_scale=0.5, logit_cap=3.0)
    block = read_block_architecture(CONFIG | keys, target)
    ops = Operations(None, np.dtype("float32"), Dense)
    head = Dense.of(jnp.asarray(TABLE), ops.dtype, is_compact=False)
    params = {"head": head, "table": head, **dict(drafter_params)}
    return BlockLayers(block, ops).apply({"params": params}, jnp.asarray(inputs), method=method)


def test_a_block_is_embedded_with_the_drafters_scale_and_not_the_targets():
    rows = TABLE[[7] + [MASK_ID] * 7]
    np.testing.assert_array_equal(call("embed", [7])[0], rows)
    nested = CONFIG["dflash_config"] | {"input_embedding_scale": 4}
    np.testing.assert_array_equal(call("embed", [7], dflash_config=nested)[0], 4 * rows)
    embedded = call("embed", [MASK_ID], {"mask_embedding": ROW})
    np.testing.assert_array_equal(embedded[0], [TABLE[MASK_ID]] + [ROW] * 7)


def test_its_logits_have_its_own_multiplier_and_cap():
    plain = TABLE[:2] @ TABLE.T
    np.testing.assert_allclose(call("scores", TABLE[None, :2]).logits[0], plain, atol=1e-4)
    got = call("scores", TABLE[None, :2], output_multiplier=2, final_logit_softcapping=30).logits[0]
    np.testing.assert_allclose(got, 30 * np.tanh(2 * plain / 30), atol=1e-4)


def test_a_drafter_with_gemmas_layers_is_refused():
    with pytest.raises(StartError, match="Gemma4DSparkModel"):
        read_block_architecture(CONFIG | {"architectures": ["Gemma4DSparkModel"]}, TARGET)


def text(string):
    return pickle.BINUNICODE + struct.pack("<I", len(string)) + string.encode()


def pickled_row(offset):
    """The opcodes that `torch.save` writes for a bfloat16 tensor [1, 64] inside its storage."""
    storage = text("storage") + b"ctorch\nBFloat16Storage\n" + text("0") + text("cpu") + b"K\x80"
    arguments = b"(" + storage + b"tQK" + bytes([offset]) + b"K\x01K@\x86K@K\x01\x86\x89"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"ccollections\nOrderedDict\n)RtR"


def with_mask_file(folder, opcodes):
    shutil.copytree(DFLASH, folder, dirs_exist_ok=True)
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mask_embedding/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("mask_embedding/data/0", np.arange(128).astype(jnp.bfloat16).tobytes())
    (folder / "mask_embedding.pt").write_bytes(content.getvalue())
    return folder


def in_dict(mask_id):
    keys = text("mask_token_id") + b"M" + struct.pack("<H", mask_id)
    return b"}(" + keys + text("embedding") + pickled_row(3) + b"u"


@pytest.mark.parametrize("opcodes", [pickled_row(3), in_dict(MASK_ID)], ids=["bare", "dict"])
def test_a_mask_embedding_is_read_without_torch_and_survives_converting(tmp_path, opcodes):
    convert(Source(str(with_mask_file(tmp_path / "source", opcodes))), tmp_path / "converted")
    for tensors in map(open_tensors, tmp_path.iterdir()):
        weights = block_weights(read_block_architecture(CONFIG, TARGET), tensors)
        (sources,) = (weight.sources for weight in weights if weight.path == "mask_embedding")
        np.testing.assert_array_equal(tensors.read(*sources.popitem()), ROW + 3)


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (in_dict(7), "is for token 7, but mask_token_id is 543"),
        (b"cbuiltins\nlist\n)R", "builtins.list is not allowed"),
        (b"K\x01", "not a vector"),
    ],
    ids=["id", "code", "number"],
)
def test_a_mask_file_that_does_not_fit_is_refused(tmp_path, opcodes, cause):
    with pytest.raises(StartError, match=cause):
        open_tensors(with_mask_file(tmp_path, opcodes))
