"""Whether an output plausibly holds class scores. Top-1 agreement means nothing for an embedding or an image."""

import re
from enum import Enum, auto

from bf16conv.ir.graph import Value
from bf16conv.ir.ops import LAST_AXIS_NORMS, RECURRENT
from bf16conv.ir.origins import made_by, source

_CLASSES = re.compile("logit|prob|score|class|label|softmax")
_OTHER = re.compile(
    "hidden|embed|feature|pool|state|present|past|cache|latent|box|coord|keypoint|image|pixel|depth|flow|audio|wave"
    "|mel|spectr|forecast|future|sample"
)
_NO_CLASSES = (*LAST_AXIS_NORMS, "LpNormalization", "Tanh", "Relu", *RECURRENT)


class Classes(Enum):
    YES = auto()
    IF_A_MATRIX = auto()
    NO = auto()

    def axis(self, rank: int) -> int | None:
        """Classes lie along the last axis of a matrix or a sequence, and along the channels of an image."""
        if rank < 2 or self is Classes.NO or (self is Classes.IF_A_MATRIX and rank > 2):
            return None
        return rank - 1 if rank < 4 else 1


def classes_of(output: Value) -> Classes:
    """By its name, and then by the op that makes it."""
    name = output.name.lower()
    if _CLASSES.search(name) or made_by(output, "Softmax", "LogSoftmax"):
        return Classes.YES
    origin = source(output)
    if _OTHER.search(name) or (origin and origin.producer and origin.producer.op in _NO_CLASSES):
        return Classes.NO
    return Classes.IF_A_MATRIX
