"""The records of drafters that draft one token in each pass, read and checked against a target."""

from dataclasses import dataclass, replace

from jaxserve.checkpoint.configs.block import MAX_CANDIDATES, check_equal, checked_taps
from jaxserve.checkpoint.configs.decoder import FULL, SLIDING
from jaxserve.checkpoint.configs.families import gemma4, llama, qwen3
from jaxserve.checkpoint.configs.fields import (
    Config,
    read_count,
    read_group,
    read_list,
    read_number,
    refuse_others,
    with_defaults,
)
from jaxserve.checkpoint.configs.records import Architecture
from jaxserve.errors import StartError

ASSISTANT_TYPES = "gemma4_assistant", "gemma4_unified_assistant"
_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Mtp:
    """The head for multi-token prediction that a checkpoint has beside its model."""

    stored_layer: int | None = None  # DeepSeek and GLM store it as this layer, after the last


@dataclass(frozen=True)
class Eagle:
    target_hidden_size: int
    head_vocab_size: int
    norms_all_taps: bool
    norms_each_tap: bool
    norms_residual: bool  # the residual stream starts from the normed state
    passes_normed: bool  # the next pass gets the state after the final norm


@dataclass(frozen=True)
class Assistant:
    """Gemma 4's. With centroids, only the tokens of those nearest to a state get logits."""

    num_centroids: int = 0
    num_chosen_centroids: int = 0


@dataclass(frozen=True)
class ChainArchitecture:
    kind: Mtp | Eagle | Assistant
    layers: Architecture
    state_width: int
    taps: tuple[int, ...] = ()  # EAGLE's: the target layers whose output is read
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def has_kv(self) -> bool:
        """Whether its passes write KV. If not, they all stay at the newest token's position."""
        return not isinstance(self.kind, Assistant)

    @property
    def sees_images(self) -> bool:
        """Whether it gets the embeddings and the positions that the target gives to images."""
        return isinstance(self.kind, Mtp) and self.layers.has_position_axes


def read_mtp(config: Config, target: Architecture) -> ChainArchitecture:
    """The head that lies in the target's own checkpoint, whose config this is."""
    config = with_defaults(config)
    experts = target.layers[-1].experts
    if experts and experts.sigmoid and target.names.shared_expert:
        if config.get("num_nextn_predict_layers", config.get("num_mtp_layers")) == 0:
            raise StartError("this model has no MTP head, since num_nextn_predict_layers is 0")
        refuse_others(config, {"num_nextn_predict_layers": (1,), "num_mtp_layers": (1,)})
        layers = replace(target, layers=target.layers[-1:])
        return ChainArchitecture(Mtp(target.num_layers), layers, target.hidden_size)
    if not (target.delta and target.attentions):
        raise StartError(
            f"the MTP head of {config.get('model_type')} is not supported"
            if config.get("num_nextn_predict_layers") or config.get("use_mtp")
            else "this model has no MTP head; Qwen3.5, DeepSeek-V3 and GLM do"
        )
    if config.get("mtp_num_hidden_layers") == 0:
        raise StartError("this model has no MTP head, since mtp_num_hidden_layers is 0")
    refuse_others(config, {"mtp_num_hidden_layers": (1,), "mtp_use_dedicated_embeddings": (False,)})
    layer = next(layer for layer in target.layers if layer.attention)
    return ChainArchitecture(Mtp(), replace(target, layers=(layer,)), target.hidden_size)


def is_eagle(config: Config) -> bool:
    """Whether it is EAGLE-3's, whose first checkpoints differ from a Llama's only by one key."""
    if kind := config.get("speculators_model_type"):
        return kind == "eagle3"
    names = str(config.get("architectures"))
    return "Eagle3" in names or ("draft_vocab_size" in config and "LlamaForCausalLM" in names)


def read_eagle(config: Config, target: Architecture) -> ChainArchitecture:
    """Read the original layout, or that of vLLM's speculators."""
    is_nested = "transformer_layer_config" in config
    layer_config = read_group(config, "transformer_layer_config") if is_nested else config
    config = {**config, **read_group(config, "eagle_config")}
    refuse_others(layer_config, {"model_type": ("llama", "qwen3")})
    refuse_others(config, {"use_aux_hidden_state": (True,), "parallel_drafting": (False,)})
    layers = (qwen3 if layer_config.get("model_type") == "qwen3" else llama).read(layer_config)
    target_hidden_size = read_count(config, "target_hidden_size", layers.hidden_size)
    check_equal("hidden_size", target_hidden_size, target.hidden_size)
    check_equal("vocab_size", layers.vocab_size, target.vocab_size)
    taps = [1, target.num_layers // 2 - 1, target.num_layers - 4]
    if config.get(_EAGLE_TAPS):  # speculators numbers the layers whose input is read
        taps = [layer - is_nested for layer in read_list(config, _EAGLE_TAPS, None, int)]
    eagle = Eagle(
        target_hidden_size,
        head_vocab_size=read_count(config, "draft_vocab_size", target.vocab_size),
        norms_all_taps=bool(config.get("norm_before_fc")),
        norms_each_tap=bool(config.get("fc_norm")),
        norms_residual=bool(config.get("norm_before_residual")),
        passes_normed=bool(config.get("norm_output")),
    )
    return ChainArchitecture(
        eagle,
        layers,
        layers.hidden_size,
        checked_taps(_EAGLE_TAPS, taps, target.num_layers),
        logit_scale=read_number(config, "logit_scale", 1),
    )


def read_assistant(config: Config, target: Architecture) -> ChainArchitecture:
    """Each of its layers reads the KV of the target's last layer of the same kind that has any."""
    check_equal(
        "backbone_hidden_size", read_count(config, "backbone_hidden_size", 1536), target.hidden_size
    )
    owners = {
        SLIDING if layer.attention.window else FULL: index
        for index, layer in enumerate(target.layers)
        if layer.attention and layer.attention.kv_layer is None and layer.attention.norms_values
    }
    if not owners:
        raise StartError("a Gemma 4 assistant needs a Gemma 4 as its target")
    refuse_others(with_defaults(config), {"hidden_size_per_layer_input": (0,)})
    layers = gemma4.read({**config, "hidden_size_per_layer_input": 0}, owners)
    check_equal("vocab_size", layers.vocab_size, target.vocab_size)
    for attention in layers.attentions:
        owner = target.attentions[attention.kv_layer or 0]
        check_equal("head_dim", attention.head_dim, owner.head_dim)
        check_equal("num_key_value_heads", attention.num_kv_heads, owner.num_kv_heads)
        if (attention.window or 0) > (owner.window or 0):
            check_equal("sliding_window", attention.window or 0, owner.window or 0)
    assistant = (
        _read_centroids(config, target) if config.get("use_ordered_embeddings") else Assistant()
    )
    return ChainArchitecture(
        assistant, layers, target.hidden_size, embedding_scale=target.embedding_scale
    )


def _read_centroids(config: Config, target: Architecture) -> Assistant:
    count = read_count(config, "num_centroids", 2048)
    num_chosen = read_count(config, "centroid_intermediate_top_k", 32)
    if target.vocab_size % count:
        raise StartError(f"num_centroids must divide vocab_size, {target.vocab_size}")
    if num_chosen > min(count, MAX_CANDIDATES):
        raise StartError(
            f"centroid_intermediate_top_k must be at most {min(count, MAX_CANDIDATES)}"
        )
    return Assistant(count, num_chosen)
