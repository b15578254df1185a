"""Regenerate data/vision.json with transformers: `python -m tests.checks.oracle_vision [NAME ...]`.

Prompts and pixels come from transformers' own processors, in float32.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

from tests.checks.oracle_families import (
    DEEP_TOWER,
    FULL,
    GEMMA3,
    GEMMA4,
    MOE,
    QWEN3_VL,
    SLIDING,
    saved,
)
from tests.helpers.media_cases import pixels
from tests.helpers.vision import (
    FIRST_ID,
    NUM_OUTPUT,
    PATH,
    SHAPES,
    SMOLVLM,
    SMOLVLM_SHAPES,
    TINY_MODELS,
    chat,
    write_vision_model,
)

IMAGE, START, END, VIDEO = range(FIRST_ID, FIRST_ID + 4)
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
GEMMA4_TEXT = GEMMA4 | {
    "vocab_size": 576,
    "use_bidirectional_attention": "vision",
    "sliding_window": 40,
}
GEMMA4_IDS = {
    "image_token_id": IMAGE,
    "boi_token_id": START,
    "eoi_token_id": END,
    "video_token_id": VIDEO,
}
PATCHES = {"patch_size": 4, "pooling_kernel_size": 2}
QWEN_TOWER = {"vision_config": DEEP_TOWER, "image_token_id": IMAGE, "video_token_id": VIDEO}
QWEN_TOWER |= {"vision_start_token_id": START, "vision_end_token_id": END}
CASES = {
    "idefics3": (
        "Idefics3",
        {"model_type": "llama"},
        {
            "vision_config": TOWER | {"image_size": 26, "patch_size": 6},
            "image_token_id": IMAGE,
            "tie_word_embeddings": False,
        },
    ),
    "qwen3_vl": ("Qwen3VL", QWEN3_VL | {"num_hidden_layers": 3}, QWEN_TOWER),
    "qwen3_vl_moe": ("Qwen3VLMoe", QWEN3_VL | MOE | {"moe_intermediate_size": 96}, QWEN_TOWER),
    "gemma3": (
        "Gemma3",
        GEMMA3,
        {
            "vision_config": TOWER | {"image_size": 40, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 25,
            "image_token_index": IMAGE,
            "boi_token_index": START,
            "eoi_token_index": END,
        },
    ),
    "gemma4": (
        "Gemma4",
        GEMMA4_TEXT
        | {
            "num_hidden_layers": 3,
            "layer_types": [SLIDING, SLIDING, FULL],
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 576,
            "pad_token_id": 3,
        },
        GEMMA4_IDS
        | {
            "vision_config": TOWER
            | PATCHES
            | {
                "num_key_value_heads": 2,
                "head_dim": 16,
                "position_embedding_size": 48,
                "use_clipped_linears": True,
                "standardize": True,
            }
        },
    ),
    "gemma4_unified": (
        "Gemma4Unified",
        GEMMA4_TEXT,
        GEMMA4_IDS
        | {
            "vision_config": PATCHES
            | {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 24}
        },
    ),
}


def processor_of(name, folder):
    stem, settings = CASES[name][0].removesuffix("Moe"), TINY_MODELS[name][1]
    named = {
        "image_token": "<image>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    named |= {
        "video_token": "<video>",
        "audio_token": "<video>",
        "boa_token": "<video>",
        "eoa_token": "<video>",
    }
    tokenizer = transformers.TokenizersBackend(
        tokenizer_file=f"{folder}/tokenizer.json",
        pad_token="<|endoftext|>",
        extra_special_tokens=named,
    )
    images = getattr(transformers, f"{stem.replace('Qwen3VL', 'Qwen2VL')}ImageProcessor")(
        **settings
    )
    parts = {"image_processor": images, "tokenizer": tokenizer}
    if name.startswith("gemma4"):
        parts["feature_extractor"] = getattr(transformers, f"{stem}AudioFeatureExtractor")()
    if name.startswith(("qwen", "gemma4")):
        parts["video_processor"] = getattr(transformers, f"{stem}VideoProcessor")()
    parts |= {"idefics3": {"image_seq_len": 4}, "gemma3": {"image_seq_length": 25}}.get(name, {})
    template = (folder / "chat_template.jinja").read_text()
    return getattr(transformers, f"{stem}Processor")(**parts, chat_template=template)


@torch.no_grad()
def reply(model, processor, shapes):
    text = processor.apply_chat_template(
        chat(lambda _: {"type": "image"}, shapes), add_generation_prompt=True
    )
    images = [Image.fromarray(pixels(*shape)) for shape in shapes]
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    options = {"max_new_tokens": NUM_OUTPUT, "do_sample": False, "eos_token_id": -1}
    out = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    logprobs, token_ids = torch.cat(out.logits).log_softmax(-1).max(-1)
    return {
        "prompt_ids": inputs["input_ids"][0].tolist(),
        "output_ids": token_ids.tolist(),
        "logprobs": [round(value, 6) for value in logprobs.tolist()],
    }


def case(name):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if name == SMOLVLM:
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(name)
        return {"replies": [reply(model, processor, [shape]) for shape in SMOLVLM_SHAPES]}
    kind = getattr(transformers, f"{CASES[name][0]}ForConditionalGeneration")
    config, shapes = saved(kind, *CASES[name][1:])
    entry = {"config": config, "shapes": shapes}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_vision_model(name, Path(scratch), entry)
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
        assert not any(report.values()), report
        return entry | {"replies": [reply(model.float(), processor_of(name, folder), SHAPES)]}


if __name__ == "__main__":
    # Its `forward` lets an image's tokens see one another in full layers too, unlike Google's code
    # and unlike its own mask for `generate`.
    unified.create_masks_for_generate = unified.create_masks_for_vision_model
    entries = json.loads(PATH.read_bytes()) if PATH.exists() else {}
    for name in sys.argv[1:] or [*CASES, SMOLVLM]:
        entries[name] = case(name)
        lines = [f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items()]
        PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
