"""Adapters with tensors for a tower, and adapters whose names or numbers are absurd."""

import numpy as np
import pytest

from jaxserve.checkpoint.peft import read_peft, read_peft_folder
from jaxserve.errors import StartError
from tests.helpers.adapters import random_adapter, write_adapter

QUERIES = "model.language_model.layers.0.self_attn.q_proj"
CONFIG, TENSORS = random_adapter({QUERIES: (8, 4)}, ".*")
IN_TOWERS = {
    "base_model.model.model.vision_tower.encoder.layers.0.q_proj.lora_A.weight": (5, 4),
    "base_model.model.vision_tower.patch_conv.lora_A.weight": (5, 3, 2, 2),
    "base_model.model.model.multi_modal_projector.mm_input_projection_weight": (4, 4),
}


def test_tensors_for_a_tower_are_dropped_unless_the_tower_runs(tmp_path):
    tower = {name: np.ones(shape, np.float32) for name, shape in IN_TOWERS.items()}
    config = CONFIG | {"modules_to_save": ["multi_modal_projector"]}
    folder, wanted = (
        str(write_adapter(tmp_path, config, TENSORS | tower)),
        read_peft(CONFIG, TENSORS),
    )
    for got in (read_peft_folder(folder), read_peft(config, TENSORS | tower)):
        np.testing.assert_equal(got, wanted)
    with pytest.raises(StartError, match="--language-model-only"):
        read_peft(CONFIG, TENSORS | tower, runs_tower=True)
    with pytest.raises(StartError, match="no tensors for the text model"):
        read_peft(CONFIG, tower)
    with pytest.raises(StartError, match=r"modules_to_save=\['lm_head'\]"):
        read_peft(CONFIG | {"modules_to_save": ["vision_tower", "lm_head"]}, TENSORS)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/" + "a" * 5000, "too long"),
        ("./" + "a/" * 2500, "too long"),
        ("/a\0b", "null"),
        ("~nobody-at-all/a", "home directory"),
        ("", "is empty"),
    ],
    ids=range(5),
)
def test_a_path_that_cannot_be_looked_up_is_refused_briefly(path, cause):
    with pytest.raises(StartError, match=cause) as caught:
        read_peft_folder(path)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora_alpha": 10**400}, "lora_alpha must be a finite"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a finite"),
        ({"lora_alpha": 1e300}, "overflow float32"),
        ({"r": -(10**400)}, "r must be a finite"),
        ({"alpha_pattern": {"q_proj": 10**400}}, "lora_alpha must be a finite"),
        ({"rank_pattern": {"a{99999999999999999999}": 2}}, "rank_pattern"),
    ],
)
def test_a_number_out_of_range_is_refused(tmp_path, changes, cause):
    with pytest.raises(StartError, match=cause):
        read_peft_folder(str(write_adapter(tmp_path, CONFIG | changes, TENSORS)))


def test_a_config_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("[" * 10**6)
    with pytest.raises(StartError, match="not valid JSON"):
        read_peft_folder(str(tmp_path))
