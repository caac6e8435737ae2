"""What each op does with its data: one row an op. These are facts; numerical policy lives in rule files.

A heavy op is one whose time goes into multiply-adds, such as a MatMul or a Conv. Its row has a `work`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

MICROSOFT = "com.microsoft::"
TENSORFLOW = "ai.onnx.converters.tensorflow::"


class Work(Enum):
    """How a heavy op's multiply-adds follow from its shapes; `ir/work.py` has the formulas."""

    PRODUCT = auto()
    CONVOLUTION = auto()
    TRANSPOSED_CONVOLUTION = auto()
    EINSUM = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    PROJECTED_ATTENTION = auto()  # it also computes the queries, keys and values from its input
    PACKED_PRODUCT = auto()  # with weights of a few bits, whose sizes are attributes
    EXPERTS = auto()


class Role(Enum):
    COMPUTES = auto()
    INTEGER_HEAVY = auto()
    REARRANGES = auto()  # every element of its output is an element of its first input
    MERGES = auto()  # every element of its output is an element of some input, or zero
    PICKS = auto()  # each element of its output is one of its inputs' or its negative, chosen by value
    AVERAGES = auto()
    CASTS = auto()
    MOVES_SEQUENCES = auto()
    READS_SHAPE = auto()  # or only the type, of its input
    CONTROL_FLOW = auto()


class Reach(Enum):
    """When a value must be exact, how far back the nodes that compute it stay float32."""

    NONE = auto()  # none of them; the value is just not stored in 16 bits or made a 16-bit input or output
    UNLEARNED = auto()  # all of them, but only if no heavy op is among them
    TO_HEAVY = auto()  # back to the nearest heavy op, which is converted, or the nearest norm, which is not
    THROUGH_HEAVY = auto()  # the same, but on through a heavy op that reads only raw inputs or positions
    WITH_HEAVY = auto()  # the same, but on through the first heavy op, whatever it reads
    ALL = auto()  # all of them, back to the model's inputs


@dataclass(frozen=True)
class Exact:
    """Inputs whose low bits matter."""

    inputs: tuple[int, ...]
    code: str  # of the reason, which says what they are to the op
    reach: Reach = Reach.TO_HEAVY


@dataclass(frozen=True)
class Op:
    role: Role = Role.COMPUTES
    work: Work | None = None
    exact: Exact | None = None
    steep_inputs: tuple[int, ...] = ()  # near zero, the op magnifies any error in these inputs
    levels_loudness: bool = False  # only the input's relative error matters, so tiny values count as much as large ones
    side_inputs: tuple[int, ...] = ()  # have a type parameter of their own, and are better left float32
    mask_input: int | None = None  # is added to attention scores
    size_inputs: tuple[int, ...] = ()  # their values decide how large the output is
    random: bool = False


def kinds(names: str, domain: str = "") -> frozenset[str]:
    return frozenset(domain + name for name in names.split())


COUNT = Exact((0, 1), "count_needed")
RANKED = Exact((0, 1), "ranked_scores")
COMPARED = Exact((0, 1), "compared_values")

_ROWS: list[tuple[frozenset[str], Op]] = [
    # Heavy ops, whose cost is multiply-adds
    (
        kinds("MatMul Gemm GroupedMatMul") | kinds("FusedMatMul FusedGemm GemmFastGelu TransposeMatMul", MICROSOFT),
        Op(work=Work.PRODUCT),
    ),
    (kinds("MatMulNBits MatMulBnb4", MICROSOFT), Op(work=Work.PACKED_PRODUCT)),
    (kinds("MoE QMoE", MICROSOFT), Op(work=Work.EXPERTS)),
    (kinds("Conv DeformConv") | kinds("FusedConv NhwcConv", MICROSOFT), Op(work=Work.CONVOLUTION)),
    (kinds("ConvTranspose"), Op(work=Work.TRANSPOSED_CONVOLUTION)),
    (kinds("Einsum"), Op(work=Work.EINSUM)),
    (kinds("LSTM GRU RNN"), Op(work=Work.RECURRENT)),
    (kinds("Attention"), Op(work=Work.ATTENTION, mask_input=3)),
    (kinds("Attention DecoderMaskedSelfAttention", MICROSOFT), Op(work=Work.PROJECTED_ATTENTION, mask_input=5)),
    (kinds("MultiHeadAttention", MICROSOFT), Op(work=Work.ATTENTION, mask_input=5)),
    (kinds("DecoderMaskedMultiHeadAttention", MICROSOFT), Op(work=Work.ATTENTION, mask_input=4)),
    (kinds("GroupQueryAttention", MICROSOFT), Op(work=Work.ATTENTION, mask_input=10)),
    (kinds("SparseAttention PagedAttention", MICROSOFT), Op(work=Work.ATTENTION)),
    (kinds("MatMulInteger ConvInteger QLinearMatMul QLinearConv"), Op(Role.INTEGER_HEAVY)),
    (
        kinds("MatMulIntegerToFloat DynamicQuantizeMatMul DynamicQuantizeLSTM QAttention QGemm", MICROSOFT),
        Op(Role.INTEGER_HEAVY),
    ),
    # Ops that compute nothing
    (
        kinds(
            "Compress DepthToSpace Flatten Gather GatherElements GatherND Identity ReverseSequence SpaceToDepth "
            "Squeeze Transpose Unsqueeze"
        ),
        Op(Role.REARRANGES),
    ),
    (kinds("CenterCropPad Expand Reshape Split Tile"), Op(Role.REARRANGES, size_inputs=(1,))),
    (kinds("Slice"), Op(Role.REARRANGES, size_inputs=(1, 2))),
    (kinds("Concat Trilu Where"), Op(Role.MERGES)),
    (kinds("Pad"), Op(Role.MERGES, size_inputs=(1,))),
    (kinds("ConstantOfShape"), Op(size_inputs=(0,))),
    (kinds("Abs Clip GlobalMaxPool Max MaxPool Min Neg Relu"), Op(Role.PICKS)),
    (kinds("Cast CastLike"), Op(Role.CASTS)),
    (
        kinds(
            "ConcatFromSequence Optional OptionalGetElement SequenceAt SequenceConstruct SequenceErase "
            "SequenceInsert SplitToSequence"
        ),
        Op(Role.MOVES_SEQUENCES),
    ),
    (kinds("Shape Size EyeLike"), Op(Role.READS_SHAPE)),
    (kinds("If Scan"), Op(Role.CONTROL_FLOW)),
    (kinds("Loop"), Op(Role.CONTROL_FLOW, size_inputs=(0,))),
    # Noise
    (kinds("RandomNormalLike RandomUniformLike"), Op(Role.READS_SHAPE, random=True)),
    (kinds("RandomNormal RandomUniform Bernoulli Multinomial"), Op(random=True)),
    (kinds("Dropout"), Op(side_inputs=(1,), random=True)),
    # Ops with inputs that must not be rounded
    (kinds("Sin Cos Tan"), Op(exact=Exact((0,), "angle", Reach.THROUGH_HEAVY))),
    (kinds("Floor Ceil Round Mod"), Op(exact=COUNT)),
    (kinds("TopK ArgMax ArgMin Hardmax Unique") | kinds("Unique", MICROSOFT), Op(exact=RANKED)),
    (kinds("Greater GreaterOrEqual Less LessOrEqual"), Op(exact=COMPARED, steep_inputs=(0, 1))),
    (kinds("Equal IsInf NonZero"), Op(exact=COMPARED)),
    (kinds("Acos Acosh Asin Atanh"), Op(exact=Exact((0,), "near_one"))),
    (kinds("RoiAlign MaxRoiPool"), Op(exact=Exact((1,), "boxes"))),
    (kinds("NonMaxSuppression"), Op(exact=Exact((0, 1, 3, 4), "boxes_and_scores"))),
    (kinds("Resize Upsample"), Op(exact=Exact((1, 2), "resize_scales"), side_inputs=(1, 2), size_inputs=(1, 2, 3))),
    (kinds("GridSample"), Op(exact=Exact((1,), "coordinates", Reach.THROUGH_HEAVY), side_inputs=(1,))),
    (kinds("GridSample", MICROSOFT), Op(exact=Exact((1,), "coordinates", Reach.THROUGH_HEAVY))),
    (kinds("CropAndResize", MICROSOFT), Op(exact=Exact((1,), "boxes"))),
    (kinds("AffineGrid"), Op(exact=Exact((0,), "coordinates"))),
    (kinds("OneHot"), Op(exact=Exact((0, 1), "positions"), side_inputs=(0, 1))),
    (kinds("Range") | kinds("Range", MICROSOFT), Op(exact=Exact((0, 1, 2), "positions"), size_inputs=(0, 1, 2))),
    (kinds("BitCast"), Op(exact=Exact((0,), "bits"))),
    # Ops that magnify what is near zero
    (kinds("Log ReduceLogSum Atan"), Op(steep_inputs=(0,), levels_loudness=True)),
    (kinds("Log1p"), Op(exact=Exact((0,), "cancellation_before"), steep_inputs=(0,), levels_loudness=True)),
    (kinds("Reciprocal Sqrt Sign"), Op(steep_inputs=(0,))),
    (kinds("Div"), Op(steep_inputs=(1,))),
    (kinds("Pow"), Op(steep_inputs=(0,), side_inputs=(1,))),
    # Ops that sum over an axis or a window
    (kinds("AveragePool GlobalAveragePool ReduceMean ReduceSum") | kinds("Sum", TENSORFLOW), Op(Role.AVERAGES)),
    # Others with side inputs
    (kinds("BatchNormalization"), Op(side_inputs=(1, 2, 3, 4))),
    (kinds("GroupNorm SkipGroupNorm", MICROSOFT), Op(side_inputs=(1, 2))),
]
_OPS = {kind: op for names, op in _ROWS for kind in names}
_ORDINARY = Op()
assert len(_OPS) == sum(len(names) for names, _ in _ROWS), "an op stands in two rows"


def facts(kind: str) -> Op:
    return _OPS.get(kind, _ORDINARY)


def _where(holds: Callable[[Op], object]) -> frozenset[str]:
    return frozenset(kind for kind, op in _OPS.items() if holds(op))


def _with_role(*roles: Role) -> frozenset[str]:
    return _where(lambda op: op.role in roles)


HEAVY = _where(lambda op: op.work)
BILINEAR = _where(lambda op: op.work in {Work.PRODUCT, Work.CONVOLUTION, Work.TRANSPOSED_CONVOLUTION, Work.EINSUM})
RECURRENT = _where(lambda op: op.work is Work.RECURRENT)
ATTENTION = _where(lambda op: op.work in {Work.ATTENTION, Work.PROJECTED_ATTENTION})
RANDOM = _where(lambda op: op.random)
NOISE_SOURCES = RANDOM - {"Dropout"}  # which draws only in training
COMPARISONS = _where(lambda op: op.exact is COMPARED)
INTEGER_HEAVY = _with_role(Role.INTEGER_HEAVY)
REARRANGERS = _with_role(Role.REARRANGES)
MOVERS = _with_role(Role.REARRANGES, Role.MERGES)
PICKERS = _with_role(Role.PICKS)
AVERAGES = _with_role(Role.AVERAGES)
CASTS = _with_role(Role.CASTS)
SEQUENCE_MOVERS = _with_role(Role.MOVES_SEQUENCES)
SHAPE_READERS = _with_role(Role.READS_SHAPE)
CONTROL_FLOW = _with_role(Role.CONTROL_FLOW)

# Groups of ops that do not follow from the rows. First, by what an op computes.
COPIERS = MOVERS | CASTS  # ops that compute nothing
SUMS = kinds("Add Sub Sum Mean")  # of its operands, element by element
SCALINGS = kinds("Mul Div")
AFFINE = kinds("Add Sub BatchNormalization") | SCALINGS  # a scale and a shift, if its other operands are constant
WEIGHTED_SUMS = kinds("MatMul Gemm Conv ConvTranspose")  # linear in a weight at input 1 and a bias at input 2
ACCUMULATING = SUMS | SCALINGS | kinds("ReduceSum Gemm")  # can add an increment to a total in each iteration
PRODUCTS = kinds("Mul Pow") | kinds("Square", TENSORFLOW)  # the ops with which a square can be written
TOTALS = kinds("ReduceSum ReduceL1") | kinds("Sum", TENSORFLOW)  # grow with the length of an axis
MAGNITUDES = kinds("Abs ReduceL1 ReduceL2 ReduceSumSquare LpPool")
BOUNDS = kinds("Min Max Clip")
PEAKS = kinds("ReduceMax ReduceMin MaxPool GlobalMaxPool")
SUMMING = kinds(
    "AveragePool GlobalAveragePool ReduceMean ReduceSum ReduceL1 ReduceL2 ReduceSumSquare Softmax LogSoftmax"
)
SCATTERS = kinds("ScatterElements ScatterND TensorScatter")
ROUNDERS = kinds("Floor Ceil Round")
RESIZERS = kinds("Resize Upsample")
EXPONENTIALS = kinds("Exp Softmax LogSoftmax ReduceLogSumExp")  # to which any very negative input is as good as -inf
SQUASHING = kinds("Sigmoid HardSigmoid Softmax LogSoftmax Tanh Softsign Exp")  # flat towards an end of their range
FADING = kinds("Exp Softmax Sigmoid Softplus ReduceProd")  # an ordinary input can make a result of 1e-10
COUNTING = kinds("Shape Size Range NonZero Unique ArgMax ArgMin TopK CumSum ReduceSum")  # in their integer results
RESHAPES = kinds("Flatten Identity Reshape Squeeze Unsqueeze")  # keep the elements in their order
LOOKUPS = kinds("Gather GatherElements") | kinds("GatherBlockQuantized", MICROSOFT)  # by the indices at input 1
LAST_AXIS_NORMS = kinds("LayerNormalization RMSNormalization")
TYPED_BY_ATTRIBUTE = kinds("Cast ConstantOfShape DequantizeLinear")  # so the rewrite sets the type of their result
QUANTIZERS = kinds("QuantizeLinear") | kinds("QuantizeLinear", MICROSOFT)
DEQUANTIZERS = kinds("DequantizeLinear") | kinds("DequantizeLinear", MICROSOFT)
# These generate text by running their bodies, which we convert. ONNX Runtime's kernel runs them, so we cannot see in.
SEARCHES = kinds("BeamSearch GreedySearch Sampling WhisperBeamSearch", MICROSOFT)
RUNNING_BODIES = CONTROL_FLOW | {"SequenceMap"}  # whose bodies are plain graphs, which we can run and see into

# Then, by which property of an input still holds for the op's result.
LINEAR = COPIERS | SUMS | SCALINGS | AVERAGES | {"Neg"}  # a linear function of one operand, if the others are constant
KEEPING_SIZE = LINEAR | PICKERS | {"CumSum"}  # a large operand makes a large result
# These keep a large constant offset. Exp restores one that was carried as a logarithm.
KEEPING_A_LEVEL = KEEPING_SIZE | SCATTERS | {"Gemm", "Resize", "Exp"}
KEEPING_POSITIONS = (LINEAR - AVERAGES) | BOUNDS | {"Abs"}  # an average of positions is no longer a position
# These keep each element's exact value, also in a sequence or an optional.
RELOCATING = COPIERS | SEQUENCE_MOVERS | SCATTERS | {"Dropout"}
# These keep a mask's huge negative value, which a Relu, for one, would remove.
KEEPING_A_MASK = RELOCATING | SUMS | SCALINGS | BOUNDS | PEAKS | {"Neg", "LogSoftmax"}

# Families that `passes/fused.py` defines in standard ops.
SPARSE_SEGMENT = {
    f"{TENSORFLOW}SparseSegment{reduction}{suffix}": reduction
    for reduction in ("SqrtN", "Mean", "Sum")
    for suffix in ("", "WithNumSegments")
}
SKIP_NORMS = kinds("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
FUSED_GELUS = kinds("Gelu BiasGelu FastGelu QuickGelu", MICROSOFT)
