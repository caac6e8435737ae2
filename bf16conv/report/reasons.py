"""The words for why a node has its precision: what the node does, and why that decides its type.

Where a reason names the op and the node that asked for it, they follow the words, as in "... for Cos at /rotary/Cos".
"""

from bf16conv.conversion.plan.plan import Reason

WORDS = {
    # Hazards
    "count_needed": "handles a count or position, which rounding could change, for",
    "ranked_scores": "handles scores, which rounding could tie or reorder, for",
    "compared_values": "handles values whose comparison could flip if they were rounded, in",
    "angle": "handles an angle, which 16 bits would round too coarsely, for",
    "boxes": "handles box coordinates, which rounding would shift, for",
    "boxes_and_scores": "handles boxes or scores, which rounding would shift or tie, for",
    "resize_scales": "handles scales, whose rounding could change the output's size, for",
    "coordinates": "handles sampling coordinates, which rounding would shift, for",
    "positions": "handles positions, which 16 bits cannot hold exactly, for",
    "bits": "handles a value whose exact bit pattern is read by",
    "quantized": "is part of a quantized computation, which a Cast would disturb, around",
    "shared_cache": "updates a cache in place, which a Cast would copy, inside",
    "attention_mask": "builds an Attention's mask, in which only the lowest value marks a row as wholly masked",
    "earlier_conversion": "was added by an earlier conversion, and must stay as it is",
    "cancellation": "handles nearly equal values, whose difference rounding would lose, in",
    "cancellation_before": "handles a small difference, whose rounding error would be magnified by",
    "near_one": "handles values near 1, whose rounding error would be magnified by",
    "sliver": "is in or beside a product with no trained weight, too small to gain from 16 bits:",
    "phase": "computes a spectrum, whose weak bins rounding would swamp, for the phase in",
    "vanishing": "handles small values that {0} could round to zero, before",
    "long_sum": "handles a long sum, which could overflow {0}, from",
    "count": "handles a count or position, which 16 bits cannot hold exactly, from",
    "grid": "handles grid coordinates, which rounding would shift, from",
    "length": "helps predict a length, so any error could change an output's shape, through",
    "state": "handles state that may be fed back, so rounding errors would add up, in",
    "level": "carries an input's offset, whose rounding could swamp the prediction added by",
    "undoes_scaling": "undoes the scaling of a weight, so its result could overflow float16",
    "log_spectrum": "computes a spectrum, whose weak bins rounding would swamp, for the logarithm in",
    "stored_mean": "handles values that rounding would flatten, since they sit on a large mean, for",
    "before_output": "is among the last ops before a float32 output, so rounding would only lose accuracy",
    "running_total": "keeps a running total, which would stop growing in 16 bits, in",
    "loop_state": "handles recurrent state, whose rounding errors would add up over the steps of",
    "narrow_sum": "is a long sum that the runtime may accumulate in {0}, where it can overflow or stall",
    "loop_total": "handles a running total, which would stop growing in 16 bits, in",
    "norm_statistics": "computes statistics, which rounding would distort, for the {0}",
    "huge_output": "carries a value that is too large for {0} to the output {1}",
    "exponential": "handles an exponential, which could overflow {0}, from",
    "sum_of_squares": "handles a sum of squares, which could overflow {0}, in",
    "huge_constant": "depends on a constant that is too large for {0}",
    "tiny_constant": "depends on a constant that is too small for {0}",
    # Rules, schemas and targets
    "unknown_body": "lies in a subgraph that bf16conv cannot analyse, inside",
    "kept": "was named by --keep-fp32",
    "forced": "was named by --force-narrow",
    "no_rule": "is not known to be safe in 16 bits, since no rule covers",
    "unknown_op": "may not accept 16 bits, since bf16conv does not know the op",
    "unknown_types": "follows an unknown op, so the types of its tensors are unknown",
    "container": "works on a sequence or an optional, and those are never converted",
    "own_cast": "is one of the model's own Casts, to or from a 16-bit type or a string",
    "no_float32": "has no float32 input or output to convert",
    "constant_rounded": "is a constant that is stored in 16 bits",
    "constant_exact": "is a constant that is still needed in float32",
    "folded": "was folded into",
    # follows a rule, whose own reason is quoted
    "rule": "{0}",
    "weights_only": "the target {0} computes in float32, so only weights are converted",
    "fixed_output_type": "the output of {0} would not become 16-bit with its inputs",
    "type_not_taken": "{0} does not accept {1}",
    "type_needs_opset": "{0} does not accept {1} at opset {2}",
    "target_refuses": "{0} has no {1}",
    "no_kernel": "{0} has no {1} kernel for",
    "already_narrow": "is already {0}",
    "float32_inputs": "has no {0} input, so converting it would only add Casts",
    "moves_float32": "only copies or reshapes float32 data, so converting it would gain nothing",
}


def reason_text(reason: Reason) -> str:
    return " ".join(
        filter(None, [WORDS[reason.code].format(*reason.about), reason.op, reason.node and f"at {reason.node}"])
    )
