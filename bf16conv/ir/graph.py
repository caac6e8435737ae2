"""The linked form of a model. Values are objects, so scopes and shadowed names need no care downstream."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from bf16conv.config.targets import Target
from bf16conv.ir.signatures import Signature, standard_signature
from bf16conv.ir.weights import Weight
from bf16conv.numerics.formats import Array, Format, format_of

FLOAT = "tensor(float)"
IN_MEMORY = "the model"  # the label of one that has no file

# The doc string of every Cast, Clip and Reshape that a conversion adds.
INSERTED = "added by bf16conv"
_MARK = onnx.NodeProto(doc_string=INSERTED)
# Marks the Mul that undoes our scaling of a weight. Names prove nothing: a user's node may have any.
UNSCALING = onnx.NodeProto(doc_string="undoes bf16conv's scaling of a weight")


@dataclass(eq=False, slots=True)
class Value:
    name: str  # unique in the whole model
    type: str | None = None  # as schemas spell it; None if nothing tells
    info: onnx.ValueInfoProto | None = None
    weight: Weight | None = None
    sparse: onnx.SparseTensorProto | None = None
    overridable: bool = False  # an input whose initializer is only its default
    producer: Node | None = field(default=None, repr=False)

    @property
    def constant(self) -> Weight | None:
        return None if self.overridable else self.weight

    @property
    def is_real(self) -> bool:
        """It holds floating numbers of any width, also inside a container."""
        return self.type is not None and ("float" in self.type or "double" in self.type)

    @property
    def format(self) -> Format | None:
        """Its format, if it is a 16-bit tensor."""
        return format_of(self.type)

    def small_constant(self) -> Array | None:
        weight = self.constant
        return weight.array() if weight and not weight.is_large else None


@dataclass(eq=False, slots=True)
class Node:
    id: str
    op: str
    domain: str
    version: int  # the opset that the node is written in
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, onnx.AttributeProto] = field(default_factory=dict)
    bodies: dict[str, Graph] = field(default_factory=dict)
    origins: tuple[str, ...] = ()  # of each call or fused node that it came out of: the id, then the op
    source: onnx.NodeProto | None = None  # holds the doc string and metadata
    folded: tuple[tuple[str, str], ...] = ()  # the id and op of each node that was folded into it

    def __post_init__(self) -> None:
        for value in self.outputs:
            if value:
                value.producer = self

    @property
    def kind(self) -> str:
        """The op with its domain, so that a foreign op is never taken for a standard one of the same name."""
        return f"{self.domain}::{self.op}" if self.domain else self.op

    @property
    def inserted(self) -> bool:
        return self.source is not None and self.source.doc_string == INSERTED

    @property
    def unscales(self) -> bool:
        return self.source is not None and self.source.doc_string == UNSCALING.doc_string

    @property
    def origin_ids(self) -> tuple[str, ...]:
        return self.origins[::2]

    @property
    def origin_ops(self) -> tuple[str, ...]:
        return self.origins[1::2]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self, index: int) -> Value | None:
        return self.outputs[index] if index < len(self.outputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value."""
        if name not in self.attributes:
            return default
        return _decoded(helper.get_attribute_value(self.attributes[name]))

    def set(self, name: str, value: Any) -> None:
        self.attributes[name] = helper.make_attribute(name, value)

    def rewired(self, inputs: list[Value | None], outputs: list[Value | None], bodies: dict[str, Graph]) -> Node:
        """The same node between other values."""
        attributes = dict(self.attributes)
        return Node(
            self.id,
            self.op,
            self.domain,
            self.version,
            inputs,
            outputs,
            attributes,
            bodies,
            self.origins,
            self.source,
            self.folded,
        )

    def reads(self) -> list[Value]:
        """Its inputs, and what its bodies take from outer scopes."""
        found = present(self.inputs)
        for body in self.bodies.values():
            own = set(body.values())
            wanted = [*(value for node in body.nodes for value in node.reads()), *body.outputs]
            found += dict.fromkeys(value for value in wanted if value not in own)
        return found


@dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]  # in an order that runs
    initializers: list[Value] = field(default_factory=list)
    source: onnx.GraphProto | None = None

    def values(self) -> Iterator[Value]:
        """The values that this scope defines."""
        yield from self.inputs
        yield from (value for value in self.initializers if not value.overridable)
        yield from [value for node in self.nodes for value in node.outputs if value is not None]

    def scopes(self) -> Iterator[Graph]:
        yield self
        for node in [node for node in self.nodes if node.bodies]:
            for body in node.bodies.values():
                yield from body.scopes()

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each after its bodies."""
        for node in self.nodes:
            if node.bodies:
                for body in node.bodies.values():
                    yield from body.walk()
            yield node


@dataclass(eq=False, slots=True)
class Model:
    graph: Graph
    opsets: dict[str, int]
    source: onnx.ModelProto
    declared: Mapping[str, Signature]  # ops that ONNX does not define, by kind
    path: Path | None = None
    made_from: tuple[Path, ...] = ()  # the files of the model that it was converted from
    metadata: Mapping[str, str] = field(default_factory=dict)  # to write over the source's
    target: Target | None = None  # whose arithmetic the emulator follows
    alias: str | None = None  # what messages call a draft, which is gone by the time that they are read
    stamp: tuple[int, ...] = ()  # of `path`, when it was read
    # A file that holds just this model for as long as it lives. No copy inherits it, since a copy may be edited.
    file: Path | None = field(default=None, init=False)

    @property
    def label(self) -> str:
        return str(self.alias or self.path or IN_MEMORY)

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def made_with(self, key: str) -> str | None:
        """The `version`, `dtype` or `target` of its conversion, if bf16conv wrote the model."""
        entries = {entry.key: entry.value for entry in self.source.metadata_props} | dict(self.metadata)
        return entries.get(f"bf16conv.{key}")

    def signature(self, node: Node, opset: int | None = None) -> Signature | None:
        """The node's types, as written or as they would be at another version of the default domain."""
        version = opset if opset and not node.domain else node.version
        return standard_signature(node.domain, node.op, version) or self.declared.get(node.kind)

    def values(self) -> Iterator[Value]:
        return chain.from_iterable(scope.values() for scope in self.graph.scopes())

    def weights(self) -> Iterator[Weight]:
        return (value.weight for value in self.values() if value.weight)

    def files(self) -> list[Path]:
        """Every file that it was read from, which no output may overwrite."""
        files = (self.path, *(weight.file for weight in self.weights()), *self.made_from)
        return list(dict.fromkeys(filter(None, files)))

    def copy(self) -> Model:
        """A model that can be edited without changing this one. The two share their weights' storage."""
        twins: dict[Value | None, Any] = {None: None}

        def copied(graph: Graph) -> Graph:
            twins.update((v, Value(v.name, v.type, v.info, v.weight, v.sparse, v.overridable)) for v in graph.values())
            nodes = [
                node.rewired(
                    [twins[value] for value in node.inputs],
                    [twins[value] for value in node.outputs],
                    {name: copied(body) for name, body in node.bodies.items()},
                )
                for node in graph.nodes
            ]
            inputs, outputs, initializers = (
                [twins[value] for value in values] for values in (graph.inputs, graph.outputs, graph.initializers)
            )
            return Graph(inputs, outputs, nodes, initializers, graph.source)

        return replace(self, graph=copied(self.graph), opsets=dict(self.opsets))


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._next = dict.fromkeys(taken, 2)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._next:
            name = f"{wanted}_{self._next[wanted]}"
            self._next[wanted] += 1
        self._next[name] = 2
        return name


def inserted_node(id: str, op: str, version: int, inputs: Iterable[Value], output: Value) -> Node:
    return Node(id, op, "", version, [*inputs], [output], source=_MARK)


def present(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in values if value is not None]


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
