"""The configs in which block drafters are published. A wrong reading only makes drafts wrong."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers.serving import COUNT, TINY, edited_copy, generate, running
from tests.helpers.speculating import recorded_rounds

DFLASH = TINY.parent / "tiny-dflash"
CONFIG = json.loads((DFLASH / "config.json").read_bytes())
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 400}


def drafts(folder):
    """-> every round's chain."""
    options = {"hedge": 0, "adaptive_speculation": False, "max_num_batched_tokens": 8}
    with running(draft=str(folder), **options) as engine, recorded_rounds(engine) as rounds:
        assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
    return [row.chains[0] for row, _ in rounds]


@pytest.fixture(scope="module")
def usual():
    return drafts(DFLASH)


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({"dflash_config": CONFIG["dflash_config"] | {"num_anchors": 512}}, True),
        ({"num_anchors": 512, "sample_from_anchor": False}, True),
        ({"sample_from_anchor": True}, False),
        (SLIDING | {"causal": False}, True),
        (SLIDING | {"sliding_window_non_causal": True}, True),
        (SLIDING, False),  # which makes it causal
        (SLIDING | {"causal": False, "sliding_window": 4}, False),
    ],
)
def test_keys_that_change_the_drafts(tmp_path, usual, changes, is_same):
    assert (drafts(edited_copy(DFLASH, tmp_path, **changes)) == usual) == is_same


def test_the_speculators_format_with_a_head_of_its_own(tmp_path, usual):
    config = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": {k: v for k, v in CONFIG.items() if k != "dflash_config"},
        "aux_hidden_state_layer_ids": [1, 3],
        "mask_token_id": 543,
        "draft_vocab_size": 570,
        "sliding_window_non_causal": False,  # as it is saved, also with no sliding layer
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    used = {token_id for chain in usual for token_id in chain}
    kept = np.setdiff1d(np.arange(576), [*{*range(576)} - used][:6])
    head = load_file(TINY / "model.safetensors")["model.embed_tokens.weight"][kept]
    tensors = {
        "lm_head.weight": head,
        "d2t": kept - np.arange(570),
        "t2d": np.isin(range(576), kept),
    }
    save_file(load_file(DFLASH / "model.safetensors") | tensors, tmp_path / "model.safetensors")
    assert drafts(tmp_path) == usual
