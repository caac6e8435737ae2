"""Finds where a real runtime first goes wrong: the nodes whose real error is far above their emulated one."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bf16conv.backends.interface import Feed, Session
from bf16conv.blame.layers import Layer, Layers
from bf16conv.blame.pairing import arrival
from bf16conv.ir.graph import FLOAT, Node, Value, present
from bf16conv.ir.selectors import selector_for
from bf16conv.numerics.formats import FLOAT16

# Two correct runs agree on the size of an error, and summing a few dozen terms in 16 bits makes it a few times larger.
_FAR_ABOVE = 8
_JUMP = 3  # a node that only passes an error on leaves it about as large
_TRACED_BYTES = 1 << 29  # of the tensors that one run shows


@dataclass(frozen=True, kw_only=True)
class Deviation:
    node: str
    op: str
    rel_l2: float
    emulated_rel_l2: float
    keep_fp32: str | None  # None for a node that is float32 already


class Measured(NamedTuple):
    layers: list[Layer]
    deviations: list[Deviation]  # in running order
    first_non_finite: Node | None


def measure_layers(emulated: Layers, local: dict[Node, float], runtime: Session, feed: Feed) -> Measured:
    """`emulated` has run on the same feed, and `local` are the nodes' own errors in it."""
    real = Layers(emulated.reference, emulated.converted, emulated.emulate)
    real.run(feed, feed, _Trace(runtime, feed, emulated).get)
    errors = {value: difference.rel_l2 for value, difference in real.differences.items()}
    originals = {twin: node for node, twin in real.pairs.items()}
    op_names = {name for node in real.original.model.graph.walk() for name in (node.op, *node.origin_ops)}
    deviations = {}
    for value, error in errors.items():
        node, expected = value.producer, emulated.differences[value].rel_l2
        if not node or node not in originals or not (value.format or value.type == FLOAT):
            continue
        arriving = (errors.get(x, errors.get(arrival(x).origin, 0.0)) for x in present(node.inputs))
        one_rounding = 2.0 ** -(value.format or FLOAT16).significant_bits  # float32 may run as TF32, with as many bits
        if error > _FAR_ABOVE * max(expected, one_rounding) and error > _JUMP * max(arriving, default=0):
            name = originals[node].id
            keep = selector_for(name, op_names) if value.format else None
            deviations[name] = Deviation(node=name, op=node.op, rel_l2=error, emulated_rel_l2=expected, keep_fp32=keep)
    by_tensor = {layer.tensor: layer.rel_l2 for layer in emulated.results({})}
    layers = [replace(layer, emulated_rel_l2=by_tensor[layer.tensor]) for layer in real.results(local)]
    return Measured(layers, list(deviations.values()), real.first_non_finite(broke_an_output=False))


class _Trace:
    """The runtime's tensors, asked for in running order. One run shows only as many as are fit to hold."""

    def __init__(self, runtime: Session, feed: Feed, emulated: Layers) -> None:
        self._runtime, self._feed, self._held = runtime, feed, dict[str, Any]()
        self._run_of: dict[str, int] = {}
        main, size = set(emulated.converted.model.graph.values()), 0
        for value, difference in emulated.differences.items():
            if value in main and (value.format or value.type == FLOAT):
                self._run_of[value.name] = size // _TRACED_BYTES
                size += 4 * difference.elements

    def get(self, value: Value) -> Any:
        if value.name not in self._run_of:
            return None
        if value.name not in self._held:
            self._held.clear()
            run = self._run_of[value.name]
            self._held = self._runtime.trace(self._feed, {name for name, at in self._run_of.items() if at == run})
        return self._held.get(value.name)
