"""New weights for a running engine: what may lie beside them, and how they are rounded."""

import jax
import numpy as np
import pytest

from jaxserve import Model
from jaxserve.ops.quantised_matrix import KernelMatrix, QuantisedPanels
from tests.checkpoint.test_published import write_published
from tests.helpers.llms import start


def test_an_update_is_refused_with_an_adapter_and_leaves_an_fp8_checkpoints_head_unrounded(
    tmp_path,
):
    folder = write_published("fp8-fine", tmp_path)
    params = Model.load(folder)[1]
    others = {"base_model.model.q_proj.lora_A.weight": (2, 64), "lm_head.bias": (576,)}
    with start(folder, quantization="fp8", max_num_seqs=1) as llm:
        for name, shape in others.items():
            with pytest.raises(ValueError, match=f"has no tensor {name}"):
                llm.update_weights(params | {name: np.ones(shape, np.float32)})
        names = "model.embed_tokens.weight", "model.layers.0.mlp.down_proj.weight"
        llm.update_weights({name: params[name] for name in names})
        held = llm._host.service.client.core.engine.runner.params
    kinds = KernelMatrix | QuantisedPanels
    assert not isinstance(held["head"], kinds)
    mlp = jax.tree.leaves(held["layers_0"]["mlp"], lambda node: isinstance(node, kinds))
    assert [isinstance(matrix, kinds) for matrix in mlp] == [True, True]
