"""What ops do with their data. These are facts; numerical policy lives in rule files."""

MICROSOFT = "com.microsoft::"
TENSORFLOW = "ai.onnx.converters.tensorflow::"


def kinds(names: str, domain: str = "") -> frozenset[str]:
    return frozenset(domain + name for name in names.split())


RECURRENT = kinds("LSTM GRU RNN")
ATTENTION = kinds("Attention") | kinds("Attention MultiHeadAttention GroupQueryAttention", MICROSOFT)

# Ops whose cost is multiply-adds.
HEAVY = (
    kinds("MatMul Gemm Conv ConvTranspose DeformConv Einsum GroupedMatMul")
    | kinds("FusedMatMul", MICROSOFT)
    | RECURRENT
    | ATTENTION
)
INTEGER_HEAVY = kinds("MatMulInteger ConvInteger QLinearMatMul QLinearConv") | kinds(
    "MatMulNBits MatMulIntegerToFloat DynamicQuantizeMatMul DynamicQuantizeLSTM QAttention QGemm", MICROSOFT
)

# Every element of their output is an element of an input, or zero.
MOVERS = kinds(
    "CenterCropPad Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"
)
CASTS = kinds("Cast CastLike")
SEQUENCE_MOVERS = kinds(
    "ConcatFromSequence Optional OptionalGetElement SequenceAt SequenceConstruct SequenceErase SequenceInsert "
    "SplitToSequence"
)

# They read only the shape or type of their input.
SHAPE_READERS = kinds("Shape Size EyeLike RandomNormalLike RandomUniformLike")
RANDOM = kinds("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial Dropout")
CONTROL_FLOW = kinds("If Loop Scan")

SPARSE_SEGMENT = {
    f"{TENSORFLOW}SparseSegment{reduction}{suffix}": reduction
    for reduction in ("SqrtN", "Mean", "Sum")
    for suffix in ("", "WithNumSegments")
}
SKIP_NORMS = kinds("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
FUSED_GELUS = kinds("Gelu BiasGelu FastGelu QuickGelu", MICROSOFT)
