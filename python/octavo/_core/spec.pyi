from collections.abc import Sequence
import enum


MAX_EXPERTS: int = 512

MAX_TOP_K: int = 16

MAX_DELTA_HEAD_DIM: int = 256

MAX_DELTA_TAPS: int = 8

class Code(enum.Enum):
    int4 = 0

    int8 = 1

    e2m1 = 2

class ScaleType(enum.Enum):
    f32 = 0

    f16 = 1

    bf16 = 2

    e4m3 = 3

    e8m0 = 4

class CodeLayout(enum.Enum):
    """How codes fill a tensor."""

    row_words = 0

    row_bytes = 1

    row_blocks = 2

    column_words = 3

    shuffled_words = 4

class Factor(enum.Enum):
    """What one number for a whole matrix does to its weights."""

    none = 0

    multiplies = 1

    divides = 2

class Packing:
    """How narrow weights are stored. See src/model/packing.h."""

    def __init__(self, *, code: Code = Code.int4, layout: CodeLayout = CodeLayout.row_words, group_columns: int = 0, scale_type: ScaleType = ScaleType.f16, has_zero_points: bool = False, zero_points_less_one: bool = False, factor: Factor = Factor.none, is_reordered: bool = False) -> None: ...

    @property
    def code(self) -> Code: ...

    @property
    def layout(self) -> CodeLayout: ...

    @property
    def group_columns(self) -> int: ...

    @property
    def scale_type(self) -> ScaleType: ...

    @property
    def has_zero_points(self) -> bool: ...

    @property
    def zero_points_less_one(self) -> bool: ...

    @property
    def factor(self) -> Factor: ...

    @property
    def is_reordered(self) -> bool: ...

    def __eq__(self, arg: object, /) -> bool: ...

class Rounding(enum.Enum):
    """How the input of an FP8 matrix is rounded."""

    none = 0

    fixed = 1

    per_row = 2

    per_group = 3

class MatrixNames:
    """The names of a stored matrix and of its scales."""

    def __init__(self, *, values: str = '', scales: str = '', input_scale: str = '', zero_points: str = '', column_groups: str = '', factor: str = '') -> None: ...

    @property
    def values(self) -> str: ...

    @property
    def scales(self) -> str: ...

    @property
    def input_scale(self) -> str: ...

    @property
    def zero_points(self) -> str: ...

    @property
    def column_groups(self) -> str: ...

    @property
    def factor(self) -> str: ...

class WeightSpec:
    """A matrix that one GEMM multiplies by."""

    def __init__(self, *, tensors: Sequence[MatrixNames] = [], is_stacked: bool = False, quantize: bool = False, rounding: Rounding = Rounding.none, packing: Packing | None = None, is_interleaved: bool = False, is_transposed: bool = False) -> None: ...

    @property
    def tensors(self) -> list[MatrixNames]: ...

    @property
    def is_stacked(self) -> bool: ...

    @property
    def quantize(self) -> bool: ...

    @property
    def rounding(self) -> Rounding: ...

    @property
    def packing(self) -> Packing | None: ...

    @property
    def is_interleaved(self) -> bool: ...

    @property
    def is_transposed(self) -> bool: ...

class VectorSpec:
    """A bias or a norm's gains. It is absent if it has no tensors."""

    def __init__(self, *, tensors: Sequence[str] = [], offset: float = 0.0, is_interleaved: bool = False, factor: float = 1.0) -> None: ...

    @property
    def tensors(self) -> list[str]: ...

    @property
    def offset(self) -> float: ...

    @property
    def is_interleaved(self) -> bool: ...

    @property
    def factor(self) -> float: ...

class RopeSpec:
    """Rotary position embedding of queries and keys."""

    def __init__(self, *, head_dim: int = 0, max_positions: int = 0, inverse_frequencies: Sequence[float] = [], is_interleaved: bool = False, attention_factor: float = 1.0, query_scales: Sequence[float] = [], query_scale_period: int = 1) -> None: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def inverse_frequencies(self) -> list[float]: ...

    @property
    def is_interleaved(self) -> bool: ...

    @property
    def attention_factor(self) -> float: ...

    @property
    def query_scales(self) -> list[float]: ...

    @property
    def query_scale_period(self) -> int: ...

    def pair_distance(self) -> int:
        """How far apart two channels that turn together then lie."""

    def channel_order(self) -> list[int]:
        """
        The stored channel that each of a head's comes from. Empty if none moves.
        """

class AttentionSpec:
    """Causal attention with grouped queries."""

    def __init__(self, *, heads: int = 0, kv_heads: int = 0, head_dim: int = 0, rope: int = 0, window: int = 0, softmax_scale: float | None = None, soft_cap: float = 0.0, qkv: WeightSpec = ..., qkv_bias: VectorSpec = ..., q_norm: VectorSpec = ..., k_norm: VectorSpec = ..., norms_span_heads: bool = False, sinks: VectorSpec = ..., out: WeightSpec = ..., out_bias: VectorSpec = ..., norms_values: bool = False, kv_layer: int | None = None, is_gated: bool = False) -> None: ...

    @property
    def heads(self) -> int: ...

    @property
    def kv_heads(self) -> int: ...

    @property
    def head_dim(self) -> int: ...

    @property
    def rope(self) -> int: ...

    @property
    def window(self) -> int: ...

    @property
    def softmax_scale(self) -> float | None: ...

    @property
    def soft_cap(self) -> float: ...

    @property
    def qkv(self) -> WeightSpec: ...

    @property
    def qkv_bias(self) -> VectorSpec: ...

    @property
    def q_norm(self) -> VectorSpec: ...

    @property
    def k_norm(self) -> VectorSpec: ...

    @property
    def norms_span_heads(self) -> bool: ...

    @property
    def sinks(self) -> VectorSpec: ...

    @property
    def out(self) -> WeightSpec: ...

    @property
    def out_bias(self) -> VectorSpec: ...

    @property
    def norms_values(self) -> bool: ...

    @property
    def kv_layer(self) -> int | None: ...

    @property
    def is_gated(self) -> bool: ...

class DeltaShape:
    """The sizes of a gated delta rule. See src/ops/delta.h."""

    def __init__(self, *, key_heads: int = 0, value_heads: int = 0, key_dim: int = 0, value_dim: int = 0, taps: int = 0) -> None: ...

    @property
    def key_heads(self) -> int: ...

    @property
    def value_heads(self) -> int: ...

    @property
    def key_dim(self) -> int: ...

    @property
    def value_dim(self) -> int: ...

    @property
    def taps(self) -> int: ...

class DeltaSpec:
    """The gated delta rule, with its convolution."""

    def __init__(self, *, shape: DeltaShape = ..., qkvz: WeightSpec = ..., ba: WeightSpec = ..., convolution: VectorSpec = ..., log_rates: VectorSpec = ..., step_bias: VectorSpec = ..., norm: VectorSpec = ..., out: WeightSpec = ...) -> None: ...

    @property
    def shape(self) -> DeltaShape: ...

    @property
    def qkvz(self) -> WeightSpec: ...

    @property
    def ba(self) -> WeightSpec: ...

    @property
    def convolution(self) -> VectorSpec: ...

    @property
    def log_rates(self) -> VectorSpec: ...

    @property
    def step_bias(self) -> VectorSpec: ...

    @property
    def norm(self) -> VectorSpec: ...

    @property
    def out(self) -> WeightSpec: ...

class Activation(enum.Enum):
    silu = 0

    gelu_tanh = 1

class Scoring(enum.Enum):
    softmax = 0

    sigmoid = 1

class MlpSpec:
    """down(activation(gate(x)) * up(x))"""

    def __init__(self, *, channels: int = 0, activation: Activation = Activation.silu, gate_up: WeightSpec = ..., gate_up_bias: VectorSpec = ..., down: WeightSpec = ..., down_bias: VectorSpec = ...) -> None: ...

    @property
    def channels(self) -> int: ...

    @property
    def activation(self) -> Activation: ...

    @property
    def gate_up(self) -> WeightSpec: ...

    @property
    def gate_up_bias(self) -> VectorSpec: ...

    @property
    def down(self) -> WeightSpec: ...

    @property
    def down_bias(self) -> VectorSpec: ...

class RoutingRule:
    """How a router's logits become a token's choices."""

    def __init__(self, *, top_k: int = 1, scoring: Scoring = Scoring.softmax, renormalizes: bool = False, factor: float = 1.0) -> None: ...

    @property
    def top_k(self) -> int: ...

    @property
    def scoring(self) -> Scoring: ...

    @property
    def renormalizes(self) -> bool: ...

    @property
    def factor(self) -> float: ...

class ClampedSwiglu:
    """g * sigmoid(slope * g) * (u + 1), within a limit."""

    def __init__(self, *, limit: float = 0.0, slope: float = 1.0) -> None: ...

    @property
    def limit(self) -> float: ...

    @property
    def slope(self) -> float: ...

class ExpertsSpec:
    """MLPs of which a router chooses a few for each token."""

    def __init__(self, *, experts: int = 0, channels: int = 0, activation: Activation = Activation.silu, clamp: ClampedSwiglu | None = None, rule: RoutingRule = ..., router: WeightSpec = ..., router_bias: VectorSpec = ..., choice_bias: VectorSpec = ..., gate_up: WeightSpec = ..., gate_up_bias: VectorSpec = ..., down: WeightSpec = ..., down_bias: VectorSpec = ..., shared: MlpSpec | None = None, expert_factors: VectorSpec = ..., router_norm: VectorSpec = ..., shared_gate: VectorSpec = ...) -> None: ...

    @property
    def experts(self) -> int: ...

    @property
    def channels(self) -> int: ...

    @property
    def activation(self) -> Activation: ...

    @property
    def clamp(self) -> ClampedSwiglu | None: ...

    @property
    def rule(self) -> RoutingRule: ...

    @property
    def router(self) -> WeightSpec: ...

    @property
    def router_bias(self) -> VectorSpec: ...

    @property
    def choice_bias(self) -> VectorSpec: ...

    @property
    def gate_up(self) -> WeightSpec: ...

    @property
    def gate_up_bias(self) -> VectorSpec: ...

    @property
    def down(self) -> WeightSpec: ...

    @property
    def down_bias(self) -> VectorSpec: ...

    @property
    def shared(self) -> MlpSpec | None: ...

    @property
    def expert_factors(self) -> VectorSpec: ...

    @property
    def router_norm(self) -> VectorSpec: ...

    @property
    def shared_gate(self) -> VectorSpec: ...

class ParallelSpec:
    """An MLP beside experts, each between norms of its own."""

    def __init__(self, *, mlp: MlpSpec = ..., after_mlp: VectorSpec = ..., before_experts: VectorSpec = ..., experts: ExpertsSpec = ..., after_experts: VectorSpec = ...) -> None: ...

    @property
    def mlp(self) -> MlpSpec: ...

    @property
    def after_mlp(self) -> VectorSpec: ...

    @property
    def before_experts(self) -> VectorSpec: ...

    @property
    def experts(self) -> ExpertsSpec: ...

    @property
    def after_experts(self) -> VectorSpec: ...

class InletSpec:
    """Brings a layer's own embedding into the residual."""

    def __init__(self, *, activation: Activation = Activation.silu, gate: WeightSpec = ..., out: WeightSpec = ..., after: VectorSpec = ...) -> None: ...

    @property
    def activation(self) -> Activation: ...

    @property
    def gate(self) -> WeightSpec: ...

    @property
    def out(self) -> WeightSpec: ...

    @property
    def after(self) -> VectorSpec: ...

class LayerEmbeddingSpec:
    """An embedding of the token for each layer."""

    def __init__(self, *, width: int = 0, table: WeightSpec = ..., table_factor: float = 1.0, projection: WeightSpec = ..., projection_factor: float = 1.0, norm: VectorSpec = ...) -> None: ...

    @property
    def width(self) -> int: ...

    @property
    def table(self) -> WeightSpec: ...

    @property
    def table_factor(self) -> float: ...

    @property
    def projection(self) -> WeightSpec: ...

    @property
    def projection_factor(self) -> float: ...

    @property
    def norm(self) -> VectorSpec: ...

class LayerSpec:
    """A mixer and a feed, each between optional norms."""

    def __init__(self, *, before_mixer: VectorSpec = ..., mixer: AttentionSpec | DeltaSpec = ..., after_mixer: VectorSpec = ..., before_feed: VectorSpec = ..., feed: MlpSpec | ExpertsSpec | ParallelSpec = ..., after_feed: VectorSpec = ..., inlet: InletSpec | None = None, scale: VectorSpec = ...) -> None: ...

    @property
    def before_mixer(self) -> VectorSpec: ...

    @property
    def mixer(self) -> AttentionSpec | DeltaSpec: ...

    @property
    def after_mixer(self) -> VectorSpec: ...

    @property
    def before_feed(self) -> VectorSpec: ...

    @property
    def feed(self) -> MlpSpec | ExpertsSpec | ParallelSpec: ...

    @property
    def after_feed(self) -> VectorSpec: ...

    @property
    def inlet(self) -> InletSpec | None: ...

    @property
    def scale(self) -> VectorSpec: ...

class EmbeddingSpec:
    """factor * table[token]"""

    def __init__(self, *, table: WeightSpec = ..., factor: float = 1.0) -> None: ...

    @property
    def table(self) -> WeightSpec: ...

    @property
    def factor(self) -> float: ...

class LogitRule:
    """A factor on the logits, and then a soft cap, if it is positive."""

    def __init__(self, *, factor: float = 1.0, cap: float = 0.0) -> None: ...

    @property
    def factor(self) -> float: ...

    @property
    def cap(self) -> float: ...

class HeadSpec:
    """The last norm and the logits. Without a table, they are tied."""

    def __init__(self, *, norm: VectorSpec = ..., table: WeightSpec | None = None, logits: LogitRule = ..., tokens: Sequence[int] = []) -> None: ...

    @property
    def norm(self) -> VectorSpec: ...

    @property
    def table(self) -> WeightSpec | None: ...

    @property
    def logits(self) -> LogitRule: ...

    @property
    def tokens(self) -> list[int]: ...

class FusionSpec:
    """Makes a decoder a draft head, which reads another's states."""

    def __init__(self, *, taps: Sequence[int] = [], tap_norms: Sequence[VectorSpec] = [], taps_norm: VectorSpec = ..., taps_projection: WeightSpec = ..., embedding_norm: VectorSpec = ..., hidden_norm: VectorSpec = ..., projection: WeightSpec | None = None, norms_residual: bool = False, norms_output: bool = True, borrows_embedding: bool = True, borrows_head: bool = True) -> None: ...

    @property
    def taps(self) -> list[int]: ...

    @property
    def tap_norms(self) -> list[VectorSpec]: ...

    @property
    def taps_norm(self) -> VectorSpec: ...

    @property
    def taps_projection(self) -> WeightSpec: ...

    @property
    def embedding_norm(self) -> VectorSpec: ...

    @property
    def hidden_norm(self) -> VectorSpec: ...

    @property
    def projection(self) -> WeightSpec | None: ...

    @property
    def norms_residual(self) -> bool: ...

    @property
    def norms_output(self) -> bool: ...

    @property
    def borrows_embedding(self) -> bool: ...

    @property
    def borrows_head(self) -> bool: ...

class ModelSpec:
    """A decoder."""

    def __init__(self, *, vocab_size: int = 0, hidden_size: int = 0, dtype: str = 'bfloat16', norm_epsilon: float = 0.0, residual_factor: float = 1.0, embedding: EmbeddingSpec = ..., ropes: Sequence[RopeSpec] = [], layers: Sequence[LayerSpec] = [], head: HeadSpec = ..., layer_embedding: LayerEmbeddingSpec | None = None, fusion: FusionSpec | None = None) -> None: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def dtype(self) -> str: ...

    @property
    def norm_epsilon(self) -> float: ...

    @property
    def residual_factor(self) -> float: ...

    @property
    def embedding(self) -> EmbeddingSpec: ...

    @property
    def ropes(self) -> list[RopeSpec]: ...

    @property
    def layers(self) -> list[LayerSpec]: ...

    @property
    def head(self) -> HeadSpec: ...

    @property
    def layer_embedding(self) -> LayerEmbeddingSpec | None: ...

    @property
    def fusion(self) -> FusionSpec | None: ...

    def validate(self) -> None: ...

    def validate_drafter(self, model: ModelSpec) -> None: ...

    def validate_ranks(self, ranks: int) -> None: ...

    def validate_device(self, device: str) -> None: ...
