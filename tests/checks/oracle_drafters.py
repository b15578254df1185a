"""Regenerate data/drafters with each drafter's reference.

    pip install ".[oracle]" && pip install --no-deps dflash==0.1.0 speculators==0.9.0
    pip install datasets hs-connectors loguru openai psutil pydantic-settings rich typer
    python -m tests.checks.oracle_drafters [NAME ...]

The target continues each prompt greedily in float32. For each token of its reply as the newest, the
reference drafts a chain from the target's states. No cache is kept, so a rejection leaves no trace.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from dflash.model import DFlash2DraftModel
from safetensors.torch import load_file
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp.model_definitions import mtp_model_classes
from transformers.modeling_layers import MtpModel

from tests.helpers.drafters import (
    FOLDER,
    NUM_DRAFTS,
    NUM_OUTPUT,
    PROMPTS,
    write_pair,
    write_target,
)
from tests.helpers.families import stored

SLIDING, FULL = "sliding_attention", "full_attention"
LAYERS = {
    "vocab_size": 576,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
}


def causal(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


def shapes_of(module, names):
    """`names` maps a tensor's name in the module to its published one, or to None."""
    return {names(k): list(v.shape) for k, v in module.state_dict().items() if names(k)}


def best(logits, token_ids=None):
    logit, column = logits.max(-1)
    return int(column if token_ids is None else token_ids[column]), float(logit)


class Mtp:
    """speculators' layer, in vLLM's loop: row t reads token t + 1 and the state at t."""

    target, target_changes, config = "qwen3_5_moe", {"mtp_num_hidden_layers": 1}, None

    def __init__(self, target):
        text = target.config.get_text_config()
        self.module = mtp_model_classes[text.model_type].first_layer_class(text)

    def name(self, name):
        outer = {
            "input_proj": "fc",
            "token_layernorm": "pre_fc_norm_embedding",
            "hidden_layernorm": "pre_fc_norm_hidden",
            "final_layernorm": "norm",
        }
        module = name.partition(".")[0]
        return f"mtp.{outer[module]}.weight" if module in outer else f"mtp.layers.0.{name}"

    def draft(self, target, ids, outputs):
        states, tokens, decoder = outputs.hidden_states[-1], ids[1:], target.get_decoder()
        for _ in range(NUM_DRAFTS):
            rotation = decoder.rotary_emb(states, torch.arange(len(tokens)).expand(3, 1, -1))
            embedded = decoder.embed_tokens(torch.tensor([tokens]))
            hidden = self.module(states, embedded, causal(len(tokens)), None, rotation)[:, -1:]
            yield (pick := best(target.lm_head(hidden)[0, 0]))
            states, tokens = torch.cat([states, hidden], 1), [*tokens, pick[0]]


class DeepSeekMtp:
    """transformers' layer, in the same loop. It is stored as one more layer of its target."""

    target, target_changes, config = "deepseek_v3", {"num_nextn_predict_layers": 1}, None

    def __init__(self, target):
        family, width = stored(self.target), target.config.hidden_size
        last, own = (f"model.layers.{target.config.num_hidden_layers - n}." for n in (1, 0))
        shapes = {k.removeprefix(last): v for k, v in family["shapes"].items() if last in k}
        shapes |= {f"{name}.weight": [width] for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes["eh_proj.weight"] = [width, 2 * width]
        self.shapes = {own + name: shape for name, shape in shapes.items()}

    def load(self, folder):
        target = load_target(folder)  # which looks for the head only at the published depths
        target._keys_to_ignore_on_load_unexpected = [
            rf"model\.layers\.{len(target.model.layers)}.*"
        ]
        self.module = MtpModel.from_pretrained(target).float().eval()

    def draft(self, target, ids, outputs):
        states, tokens, decoder = outputs.hidden_states[-1], ids[1:], target.get_decoder()
        for _ in range(NUM_DRAFTS):
            rotation = decoder.rotary_emb(states, 1 + torch.arange(len(tokens))[None])
            inputs = decoder.embed_tokens(torch.tensor([tokens])), states, rotation
            hidden = self.module.layers[0](*inputs, causal(len(tokens)), None, None)[:, -1:]
            yield (pick := best(target.lm_head(hidden)[0, 0]))
            states, tokens = torch.cat([states, hidden], 1), [*tokens, pick[0]]


class GlmMtp(DeepSeekMtp):
    target = "glm4_moe"


class Eagle:
    """speculators' modules in the same loop, saved in the original layout."""

    target, target_changes, taps = "tiny-qwen3", {}, (0, 1, 2)
    keys = {"draft_vocab_size": 200}  # noqa: RUF012
    layers = LAYERS | {"model_type": "llama"}

    def __init__(self, target):
        inputs = {"eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in self.taps]}
        config = Eagle3SpeculatorConfig(transformer_layer_config=self.layers, **self.keys | inputs)
        config.transformer_layer_config._attn_implementation = "eager"
        self.module = Eagle3DraftModel(config)
        self.module.embed_tokens = target.get_input_embeddings()

    @property
    def config(self):
        taps = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": self.taps}}
        return self.layers | self.keys | taps | {"architectures": ["LlamaForCausalLMEagle3"]}

    def name(self, name):
        is_borrowed = name.startswith(("verifier", "embed_tokens", "t2d"))
        return None if is_borrowed else name.replace("layers.0.", "midlayer.")

    def draft(self, target, ids, outputs):
        model, taps = self.module, [outputs.hidden_states[tap + 1] for tap in self.taps]
        taps = (
            [norm(tap) for norm, tap in zip(model.fc_norm, taps, strict=True)]
            if model.fc_norm
            else taps
        )
        states, tokens = torch.cat(taps, -1), ids[1:]
        states = model.fc(model.input_norm(states) if model.input_norm else states)
        for _ in range(NUM_DRAFTS):
            x = torch.cat([model.embed_tokens(torch.tensor([tokens])), states], -1)
            rotation = model.rotary_emb(x, 1 + torch.arange(len(tokens))[None])
            for layer in model.layers:
                x = layer(x, attention_mask=causal(len(tokens)), position_embeddings=rotation)
            hidden = model.norm(x[:, -1:])
            yield (
                pick := best(model.lm_head(hidden)[0, 0], model.d2t + torch.arange(len(model.d2t)))
            )
            state = hidden if model.config.norm_output else x[:, -1:]
            states, tokens = torch.cat([states, state], 1), [*tokens, pick[0]]


class Eagle31(Eagle):
    """EAGLE-3.1 with two of Qwen3's layers and its own embedding, in speculators' layout."""

    keys = Eagle.keys | {"fc_norm": True, "norm_output": True}
    layers = LAYERS | {"model_type": "qwen3", "num_hidden_layers": 2}

    def __init__(self, target):
        super().__init__(target)
        self.module.embed_tokens = torch.nn.Embedding(576, 64)

    @property
    def config(self):
        inputs = {"eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in self.taps]}
        kind = {"speculators_model_type": "eagle3", "transformer_layer_config": self.layers}
        return kind | self.keys | inputs

    def name(self, name):
        return None if name.startswith(("verifier", "t2d")) else name


class EagleNormed(Eagle31):
    keys = Eagle.keys | {"norm_before_fc": True, "norm_before_residual": True}
    layers = Eagle.layers


class DFlash2:
    target, target_changes = "tiny-qwen3", {}
    config = LAYERS | {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "num_target_layers": 4,
        "dflash_config": {
            "block_size": NUM_DRAFTS + 1,
            "mask_token_id": 543,
            "output_multiplier": 0.5,
        }
        | {"target_layer_ids": [0, 2], "conv_kernel_size": 3, "conv_group_size": 16}
        | {"selector_rank": 8, "selector_top_k": 6},
    }

    def __init__(self, target):
        self.module = DFlash2DraftModel(transformers.Qwen3Config(**self.config))

    def name(self, name):
        return name.replace("codebook.weight", "codebook")

    def draft(self, target, ids, outputs):
        model, block = self.module, torch.tensor([[ids[-1]] + [543] * NUM_DRAFTS])
        taps = torch.cat([outputs.hidden_states[tap + 1] for tap in model.target_layer_ids], -1)
        positions = torch.arange(len(ids) + NUM_DRAFTS)[None]
        hidden = model(positions, None, target.get_input_embeddings()(block), taps)[:, 1:]
        tokens = model.propose(hidden, block[:, 0], target.lm_head, 0)[0][0]
        logits, selector = model.compute_logits(hidden, target.lm_head)[0], model.candidate_selector
        codes = selector.predecessor_codebook(torch.cat([block[0, :1], tokens[:-1]]))
        codes = codes * selector.hidden_projection(hidden[0]) * selector.successor_codebook(tokens)
        scores = logits[range(NUM_DRAFTS), tokens] + codes.sum(-1)
        return zip(tokens.tolist(), scores.tolist(), strict=True)


class Assistant:
    """transformers' model, in its loop. It gets the keys that the target's cache would hold."""

    target, target_changes, keys = "gemma4-experts", {}, {}

    def __init__(self, target):
        text = stored(self.target)["config"]
        text = dict(text.get("text_config", text))
        narrow = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
        narrow |= {"layer_types": [SLIDING, FULL], "num_kv_shared_layers": 2}
        narrow |= dict.fromkeys(["hidden_size_per_layer_input", "vocab_size_per_layer_input"], 0)
        narrow |= dict.fromkeys(["enable_moe_block", "use_double_wide_mlp"], False)
        narrow["per_layer_config"] = {"1": [*text["per_layer_config"].values()][-1]}
        config = transformers.Gemma4AssistantConfig(
            text_config=text | narrow, backbone_hidden_size=text["hidden_size"], **self.keys
        )
        self.config = json.loads(config.to_json_string())
        self.module = transformers.Gemma4AssistantForCausalLM(config)

    def name(self, name):
        return None if name == "lm_head.weight" else name

    def draft(self, target, ids, outputs):
        state, token, shared = (
            outputs.hidden_states[-1][:, -1:],
            ids[-1],
            dict(outputs.shared_kv_states),
        )
        window = target.config.get_text_config().sliding_window
        shared[SLIDING] = tuple(part[:, :, 1 - window :] for part in shared[SLIDING])
        for _ in range(NUM_DRAFTS):
            embedded = target.get_input_embeddings()(torch.tensor([[token]]))
            result = self.module(
                inputs_embeds=torch.cat([embedded, state], -1),
                position_ids=torch.tensor([[len(ids) - 1]]),
                shared_kv_states=shared,
            )
            yield (pick := best(result.logits[0, 0]))
            state, token = result.last_hidden_state, pick[0]


class AssistantWithCentroids(Assistant):
    target = "gemma4"
    keys = {"use_ordered_embeddings": True, "num_centroids": 25, "centroid_intermediate_top_k": 3}  # noqa: RUF012


KINDS = {
    "mtp": Mtp,
    "mtp-deepseek": DeepSeekMtp,
    "mtp-glm": GlmMtp,
    "dflash2": DFlash2,
    "assistant": Assistant,
    "assistant-centroids": AssistantWithCentroids,
    "eagle3": Eagle,
    "eagle3.1": Eagle31,
    "eagle3-normed": EagleNormed,
}


def load_target(folder):
    kind = getattr(
        transformers, json.loads((folder / "config.json").read_bytes())["architectures"][0]
    )
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def run_target(target, ids):
    is_gemma = "gemma" in target.config.model_type
    extras = {"return_shared_kv_states": True} if is_gemma else {}
    return target(
        input_ids=torch.tensor([ids]), use_cache=False, output_hidden_states=True, **extras
    )


@torch.no_grad()
def write_case(name, scratch):
    kind = KINDS[name]
    spec = {
        "target": kind.target,
        "target_changes": kind.target_changes,
        "config": {},
        "shapes": {},
    }
    target = load_target(write_target(spec, scratch / "bare"))
    reference = kind(target)
    loads_itself = isinstance(reference, DeepSeekMtp)
    shapes = reference.shapes if loads_itself else shapes_of(reference.module, reference.name)
    spec |= {"config": reference.config, "shapes": shapes}
    folder, draft = write_pair(spec, scratch)
    if loads_itself:
        reference.load(folder)
    else:
        tensors = load_file((folder if draft == "mtp" else Path(draft)) / "model.safetensors")
        for own, tensor in reference.module.eval().state_dict().items():
            if published := reference.name(own):
                tensor.copy_(tensors[published])
    spec["replies"] = []
    for prompt in PROMPTS:
        ids, rounds = list(prompt), []
        for _ in range(NUM_OUTPUT):
            outputs = run_target(target, ids)
            ids.append(int(outputs.logits[0, -1].argmax()))
            drafts, logits = zip(*reference.draft(target, ids, outputs), strict=True)
            rounds.append({"drafts": drafts, "logits": [round(x, 5) for x in logits]})
        spec["replies"].append({"output_ids": ids[len(prompt) :], "rounds": rounds})
    lines = [f'"{key}": {json.dumps(part)}' for key, part in spec.items()]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            write_case(name, Path(scratch))
