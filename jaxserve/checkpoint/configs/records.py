"""The frozen records that describe a model of any family. Architecture holds the others."""

import re
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    attention_factor: float
    truncate: bool


@dataclass(frozen=True)
class DividedScaling:
    """Divides each pair's frequency by a factor. GGUF files hold Llama 3's scaling in this form."""

    divisors: tuple[float, ...]


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE: a sequence over `original_positions` uses the `long` divisors from its start."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_positions: int
    attention_factor: float


Scaling = Llama3Scaling | YarnScaling | DividedScaling | LongScaling


@dataclass(frozen=True)
class Rope:
    """The rotary position embedding of a head's queries and keys."""

    theta: float
    num_pairs: int  # dimension i pairs with i + num_pairs; any beyond those do not rotate
    scaling: Scaling | None = None
    num_unrotated: int = 0  # the slowest pairs, which do not rotate either
    sections: tuple[int, ...] = ()  # M-RoPE: pairs for time, row and column, interleaved
    query_gain: float = 1.0  # on top of the usual D ** -0.5
    query_growth: tuple[float, int] | None = None  # (b, n): times 1 + b * ln(1 + position // n)


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (MLA), whose heads' keys and values come from one vector.

    Its Attention has one KV head, which is that latent and then a rotated key.
    """

    rank: int
    query_rank: int | None  # of the queries' own latent, if they have one
    plain_dim: int  # the part of a head's query and key that is not rotated
    value_dim: int
    is_interleaved: bool  # the checkpoint rotates neighbouring dimensions


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None  # a query sees this many positions, its own included
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    is_gated: bool = False
    has_sinks: bool = False
    norms_values: bool = False
    values_from_keys: bool = False  # one projection gives both
    kv_layer: int | None = None  # an earlier layer, whose KV it reads in place of having any
    is_causal: bool = True  # a drafter's may see its whole block
    kv_copies: int = 1  # of each stored KV head, for a mesh with more devices than KV heads
    latent: Latent | None = None
    sees_whole_images: bool = False  # an image's tokens see its later ones too

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def attended_dim(self) -> int:
        """The size of the values in its cache."""
        return self.latent.rank if self.latent else self.head_dim


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, which keeps a state in place of KV."""

    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int
    conv_tokens: int
    key_copies: int = 1  # as `Attention.kv_copies`

    @property
    def conv_width(self) -> int:
        """The convolution's channels for one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim


@dataclass(frozen=True)
class ShortConv:
    """LFM2's gated causal convolution, which keeps only its last inputs in place of KV."""

    width: int
    conv_tokens: int
    num_parts: int = 1  # of its channels, one for each device

    @property
    def conv_width(self) -> int:
        return self.width // self.num_parts


Mixer = Attention | DeltaNet | ShortConv


@dataclass(frozen=True)
class ClampedSwiglu:
    """(up + 1) * gate * sigmoid(alpha * gate), after both are clamped to the limit."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Literal["silu", "gelu"] | ClampedSwiglu = "silu"
    has_bias: bool = False


@dataclass(frozen=True)
class SigmoidRouter:
    """DeepSeek's router. It chooses by sigmoids plus a bias, and weighs by the sigmoids alone."""

    num_groups: int = 1  # of experts. A group's score is that of its two best.
    num_chosen_groups: int = 1
    scale: float = 1.0  # of the shares
    has_bias: bool = True


@dataclass(frozen=True)
class Experts:
    count: int
    num_chosen: int
    mlp: Mlp  # of each expert
    renormalises: bool = True  # the chosen ones' shares add up to 1
    gates_dense: bool = False  # the layer's own MLP is a shared expert, with a gate
    # Gemma 4: they are a branch beside that MLP, with separate norms and a scale for each expert.
    is_separate_branch: bool = False
    sigmoid: SigmoidRouter | None = None  # in place of a softmax


@dataclass(frozen=True)
class BlockConvolution:
    """DFlash 2's causal convolution within a block, whose kernel each token adds to."""

    num_taps: int
    group_width: int  # channels that share what a token adds
    block_tokens: int


@dataclass(frozen=True)
class LayerSpec:
    """A mixer, and then an MLP, experts or both. Each of the two adds to the residual stream."""

    mixer: Mixer
    mlp: Mlp | None
    experts: Experts | None = None
    norms_inputs: bool = True  # of the two branches
    norms_outputs: bool = False
    branch_scale: float = 1.0
    per_layer_width: int = 0  # of an input that each token has for this layer alone
    scales_stream: bool = False  # by a learned number, at the layer's end
    convolution: BlockConvolution | None = None  # before and after each branch

    @property
    def attention(self) -> Attention | None:
        return self.mixer if isinstance(self.mixer, Attention) else None


@dataclass(frozen=True)
class Names:
    """What a checkpoint calls the modules of a layer."""

    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    attention_output_norm: str = "post_attention_layernorm"
    mlp_output_norm: str = "post_feedforward_layernorm"
    final_norm: str = "norm"
    qkv: str | None = None  # if one matrix holds all three
    attention_out: str = "o_proj"
    q_norm: str = "q_norm"
    k_norm: str = "k_norm"
    fuses_delta: bool = False  # DeltaNet's inputs are two matrices, with rows by key head
    gate: str = "gate_proj"  # these three are those of the experts too
    up: str = "up_proj"
    down: str = "down_proj"
    gate_up: str | None = None  # if one matrix holds both
    mlp: str = "mlp"
    shared_expert: str | None = None  # the MLP of a layer with experts, if it has another name
    router: str = "mlp.gate"
    router_bias: str = "mlp.gate.e_score_correction_bias"
    experts: str = "mlp.experts"
    alternates_gates: bool = False  # the experts' gates and ups are interleaved in one tensor

    def mlp_of(self, layer: LayerSpec) -> str:
        return (layer.experts and self.shared_expert) or self.mlp


@dataclass(frozen=True)
class ModuleRule:
    """How the modules were quantised whose names match `pattern` from their start."""

    pattern: str
    is_symmetric: bool  # the zero is the middle code, whatever is stored
    group: int | None


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint's matrices were published."""

    layout: str  # fp8, compressed-tensors, awq, gptq, gptq_v2, mxfp4 or gguf
    bits: tuple[int, ...]
    group: int | None = None  # inputs that share a scale
    block: tuple[int, int] | None = None  # or outputs and inputs
    kind: str | None = None  # its name for `--quantization`, if all matrices have one kind
    rules: tuple[ModuleRule, ...] = ()  # of which the first that matches a module applies

    def rule_for(self, module: str) -> ModuleRule:
        matching = (rule for rule in self.rules if re.match(rule.pattern, module))
        return next(matching, ModuleRule("", False, self.group))


@dataclass(frozen=True)
class Bert:
    """An encoder with layer norms. Only ModernBERT's layer specs give more than sizes."""

    kind: Literal["bert", "mpnet", "modernbert"]
    num_token_types: int = 0
    first_position: int = 0  # RoBERTa and MPNet count from after their padding id
    num_bias_buckets: int = 0  # of MPNet's bias on attention, by distance
    head_pooling: str = "first"  # of a reranker


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_head: bool
    zero_centred_norms: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    per_layer_vocab_size: int = 0  # of the table of per-layer inputs, or 0 if there is none
    per_layer_image_id: int = 0  # the row of that table which an image's tokens read
    names: Names = field(default_factory=Names)
    quantisation: Quantisation | None = None
    bert: Bert | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def expert_layers(self) -> dict[int, Experts]:
        """The experts of each layer that has any, by its index."""
        return {index: layer.experts for index, layer in enumerate(self.layers) if layer.experts}

    @property
    def routing_shape(self) -> tuple[int, int]:
        """The shape of one token's routed experts: layers with experts, and choices in each."""
        layers = self.expert_layers.values()
        return len(layers), max((experts.num_chosen for experts in layers), default=0)

    @property
    def delta(self) -> DeltaNet | None:
        """The spec of its Gated DeltaNet layers, or None."""
        return next(
            (layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)), None
        )

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a state in place of KV."""
        return len(self.attentions) < self.num_layers

    @property
    def has_position_axes(self) -> bool:
        """Whether positions have a time, a row and a column, as under M-RoPE."""
        return any(rope.sections for rope in self.ropes)

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(attention.rope for attention in self.attentions))

    @property
    def max_short_tokens(self) -> int:
        """The longest sequence that LongRoPE counts as short, or 0 without LongRoPE."""
        scalings = (rope.scaling for rope in self.ropes)
        return next((s.original_positions for s in scalings if isinstance(s, LongScaling)), 0)
