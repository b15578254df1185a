"""Normalise other engines' and APIs' fields to ours, and refuse those whose feature we lack."""

import logging
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxserve.errors import RequestError

logger = logging.getLogger(__name__)

Pairs = Iterator[tuple[str, Any]]  # our name, dotted if it is inside an object, and the value

_NESTED = "structured_outputs."
_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens"), "max_tokens"),
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
    "no_stop_trim": "include_stop_str_in_output",
    **dict.fromkeys(("thinking_budget", "thinking_budget_tokens"), "thinking_token_budget"),
    "guided_json": "structured_outputs.json",
    **dict.fromkeys(("regex", "guided_regex"), "structured_outputs.regex"),
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf"), "structured_outputs.grammar"),
    "guided_choice": "structured_outputs.choice",
    "guided_whitespace_pattern": "structured_outputs.whitespace_pattern",
    "disable_any_whitespace": "structured_outputs.disable_any_whitespace",
    "disable_additional_properties": "structured_outputs.disable_additional_properties",
}
# PHP and Lua write an empty object as a list, and forms send what was left blank.
_MAY_BE_EMPTY = {"logit_bias", "tools", "tool_choice", "stream_options", "chat_template_kwargs"}
_MAY_BE_EMPTY |= {"response_format", "structured_outputs", "stop_token_ids", "reasoning_effort"}
_MAY_BE_EMPTY |= {"grammar", "format", "extra_body", "reasoning", "thinking", "stop"}

# What is not implemented, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("functions", "bad_words", "logprob_token_ids", "lora", "stop_regex"), ([],)),
    **dict.fromkeys(("options", "vllm_xargs", "custom_params", "media_io_kwargs"), ({},)),
    **dict.fromkeys(("tokenization_kwargs", "mm_processor_kwargs", "sampling_params"), ({},)),
    **dict.fromkeys(("echo", "use_beam_search", "return_token_strs", "watermark"), (False,)),
    **dict.fromkeys(("continue_final_message", "reasoning_compression", "raw"), (False,)),
    "seal_reasoning": (False,),
    **dict.fromkeys(("return_hidden_states", "grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("include_reasoning", "separate_reasoning"), (True,)),
    **dict.fromkeys(("top_logprobs", "priority", "n_probs", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier"), (0,)),
    **dict.fromkeys(("xtc_probability", "top_a", "smoothing_factor", "min_keep"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("length_penalty", "num_beams", "typical_p", "typ_p", "tfs_z", "tfs"), (1,)),
    **dict.fromkeys(("suffix", "system", "instructions"), ("",)),
    "modalities": (["text"],),
    "top_n_sigma": (0, -1),
    "repeat_last_n": (-1,),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    "truncation": ("disabled",),
    **dict.fromkeys(("return_routed_experts", "enable_return_routed_experts"), (False,)),
    "logprobs_mode": ("raw_logprobs",),
    **dict.fromkeys(("return_logprob", "return_text_in_logprobs", "return_entropy"), (False,)),
    **dict.fromkeys(("return_prompt_text", "return_token_offsets", "return_tokens"), (False,)),
    **dict.fromkeys(("details", "decoder_input_details", "return_full_text"), (False,)),
    **dict.fromkeys(("top_logprobs_num", "top_n_tokens", "n_keep", "n_indent"), (0,)),
    **dict.fromkeys(("token_ids_logprob", "suppress_tokens", "banned_strings"), ([],)),
    **dict.fromkeys(("max_tool_calls", "truncation_side", "t_max_predict_ms"), ()),
    **dict.fromkeys(("image_data", "audio_data", "video_data", "multi_modal_data"), ()),
    **dict.fromkeys(("negative_prompt", "guidance_scale", "context", "session_params"), ()),
    "logprob_start_len": (-1,),
    "stream_reasoning": (True,),
    "detokenize": (True,),
    **dict.fromkeys(("allowed_token_ids", "logits_processors", "custom_logit_processor"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "input_embeds", "input_ids"), ()),
    **dict.fromkeys(("lora_request", "lora_path", "adapter_id", "prompt_adapter_request"), ()),
    **dict.fromkeys(("web_search_options", "audio", "chat_template", "documents", "images"), ()),
    **dict.fromkeys(("repetition_detection", "structural_tag", "guided_options_request"), ()),
    **dict.fromkeys(("samplers", "previous_response_id", "kv_transfer_params", "template"), ()),
    **dict.fromkeys(("guided_decoding", "output_config", "nvext", "generation_config"), ({},)),
    **dict.fromkeys(("parameters", "response_schema", "generationConfig"), ({},)),
    **dict.fromkeys(("max_length", "truncate"), ()),
    **dict.fromkeys(("bad_words_ids", "mcp_servers"), ([],)),
    **dict.fromkeys(("thread", "container"), ()),
    "text": ({}, {"format": {"type": "text"}}),
    # These are chat's, as are some of the above.
    **dict.fromkeys(("tools", "max_completion_tokens", "thinking_token_budget"), ()),
    **dict.fromkeys(("reasoning_effort", "enable_thinking"), ()),
}
_BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "parallel_tool_calls"),
    *("prompt_cache_options", "client_metadata", "context_management", "cache_control"),
    "verbosity",  # a hint, which no open model was trained on
}
_MAX_LOGGED_FIELDS = 256
_logged_fields: set[str] = set()


def normalise(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields under our names. Two spellings of one field must agree."""
    normalised: dict[str, Any] = {}
    for source, source_value in fields.items():
        for path, value in _pairs(source, source_value):
            outer, _, name = path.rpartition(".") if path.startswith(_NESTED) else ("", "", path)
            holder = normalised.setdefault(outer, {}) if outer else normalised
            if not isinstance(holder, dict) or holder.setdefault(name, value) != value:
                raise RequestError(
                    source[:80], f"disagrees with another field that sets {path:.80}"
                )
    return normalised


def is_known(name: str) -> bool:
    """Whether `check_unread` refuses this field or ignores it on purpose."""
    return name in _UNSUPPORTED or name in _BOOKKEEPING


def check_unread(fields: Mapping[str, Any]) -> None:
    """Check the fields that a route did not read: refuse unsupported ones, and log unknown ones."""
    for name, value in fields.items():
        if name in _UNSUPPORTED:
            if value not in _UNSUPPORTED[name]:
                raise RequestError(name, "is not supported")
        elif name not in _BOOKKEEPING:
            shown = repr(name[:78])
            if shown not in _logged_fields and len(_logged_fields) < _MAX_LOGGED_FIELDS:
                _logged_fields.add(shown)
                logger.warning("Ignoring the unknown request field %s", shown)


def _pairs(name: str, value: Any) -> Pairs:
    """Our fields that one field of a request sets."""
    if value is None or (name in _MAY_BE_EMPTY and value in ("", [], {})):
        return
    if name in _READERS:
        yield from _READERS[name](name, value)
    else:
        yield _NAMES.get(name, name), value


def _members(name: str, value: Any) -> Pairs:
    if not isinstance(value, dict):
        raise RequestError(name, "must be an object")
    return ((key, each) for key, each in value.items() if each is not None)


def _structured_outputs(name: str, value: Any) -> Pairs:
    return ((f"{name}.{key.replace('.', '_')}", each) for key, each in _members(name, value))


def _extra_body(name: str, value: Any) -> Pairs:
    """Unwrap `extra_body`, an argument of OpenAI's client that people copy into batch files."""
    return (pair for member in _members(name, value) for pair in _pairs(*member))


def _think(name: str, value: Any) -> Pairs:
    yield "reasoning_effort" if isinstance(value, str) else "enable_thinking", value


def _thinking(name: str, value: Any) -> Pairs:
    """Read Anthropic's `thinking`, or OpenRouter's `reasoning`."""
    for member in _members(name, {"enabled": value} if isinstance(value, bool) else value):
        match member:
            case "type", "enabled" | "disabled" as kind:
                yield "enable_thinking", kind == "enabled"
            case "enabled", is_on:
                yield "enable_thinking", is_on
            case "budget_tokens" | "max_tokens", budget:
                yield "thinking_token_budget", budget
            case "effort", effort:
                yield "reasoning_effort", effort
            case "exclude", bool(is_excluded):
                yield "include_reasoning", not is_excluded
            case "display", "omitted" | "summarized" | "updates" | "titles" as display:
                yield "seal_reasoning", display != "summarized"
            case ("type", "adaptive" | "auto" | "between_tools") | ("mode", "standard"):
                pass
            case "summary" | "generate_summary" | "context" | "block_binding", _:
                pass
            case key, setting:
                raise RequestError(name, f"{key[:40]}: {reprlib.repr(setting)} is not supported")


def _format(name: str, value: Any) -> Pairs:
    """Read Ollama's `format`."""
    yield "structured_outputs.json", {"type": "object"} if value == "json" else value


def _json_schema(name: str, value: Any) -> Pairs:
    """Read llama.cpp's and SGLang's `json_schema`, which may have `response_format`'s wrapper."""
    if isinstance(value, dict) and isinstance(value.get("schema"), dict):
        yield "response_format", {"type": "json_schema", "json_schema": value}
    else:
        yield "structured_outputs.json", value


def _predict(name: str, value: Any) -> Pairs:
    """Read llama.cpp's and Ollama's token limit, where -1 and -2 mean none."""
    return iter(() if value in (-1, -2) else [("max_tokens", value)])


def _do_sample(name: str, value: Any) -> Pairs:
    return iter(() if value else [("temperature", 0)])


_READERS: dict[str, Callable[[str, Any], Pairs]] = {
    "structured_outputs": _structured_outputs,
    "extra_body": _extra_body,
    "think": _think,
    **dict.fromkeys(("thinking", "reasoning"), _thinking),
    "format": _format,
    "json_schema": _json_schema,
    **dict.fromkeys(("n_predict", "num_predict"), _predict),
    "do_sample": _do_sample,
}
