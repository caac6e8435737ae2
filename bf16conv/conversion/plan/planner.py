"""Turns an analysed model and the user's options into a type for every value, and a reason for every node."""

import logging
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bf16conv.config.options import Options
from bf16conv.conversion.plan.analysis import Analysis
from bf16conv.conversion.plan.classes import OpsetFor, classify
from bf16conv.conversion.plan.flow import Vertex
from bf16conv.conversion.plan.paint import Painting
from bf16conv.conversion.plan.plan import PrecisionPlan, Reason, Ruling, TypeAssignment
from bf16conv.conversion.plan.policy import Policy
from bf16conv.ir.graph import FLOAT, Node, Value, present
from bf16conv.ir.ports import Use
from bf16conv.numerics.filters import Filters
from bf16conv.support.diagnostics import Diagnostic, FrozenDict, note, warning

_log = logging.getLogger(__name__)
_LEFT_OVER = {"safe": "float32_inputs", "transparent": "moves_float32"}


class Planner:
    def __init__(self, analysis: Analysis, options: Options, opset_for: OpsetFor | None = None) -> None:
        """Plans at the model's own opset, unless `opset_for` asks what others would allow."""
        model = analysis.model
        self.analysis, self.options = analysis, options
        self.policy = Policy(analysis, options)
        self.classes = classify(analysis, self.policy, options, opset_for or (lambda vertex, classed: model.opset))
        _log.info("classify: %d of %d vertices touch float32", len(self.classes), len(analysis.flow.vertices))
        self._can_cast = opset_for is not None or model.opset >= options.format.first_opset
        self._inputs, self._outputs = self._interface()
        self.painting = Painting(analysis.flow, self.classes, self._inputs, self._outputs)

    def plan(self) -> PrecisionPlan:
        narrow, classes = self.painting.narrow, self.classes
        read = (value for vertex in narrow for value in vertex.inputs if value and self.painting.readers(value).narrow)
        return PrecisionPlan(
            types=self.assignment,
            rulings=FrozenDict(self._rulings()),
            narrow=frozenset(vertex.node for vertex in narrow),
            only_moving=frozenset(vertex.node for vertex in narrow if classes[vertex].class_ == "transparent"),
            forced=frozenset(self.policy.forced),
            refused=frozenset(vertex.node for vertex, classed in classes.items() if classed.is_refused),
            rounded=self.assignment.values.union(read, self._outputs),
            masked=frozenset(self.analysis.hazards.masked),
            matched=FrozenDict(self.policy.matched_by_predicates()),
            diagnostics=(*self.policy.unmatched(), *self._diagnostics()),
        )

    @cached_property
    def assignment(self) -> TypeAssignment:
        graph = self.analysis.model.graph
        values = set(self._inputs)
        uses: set[Use] = {(graph, i) for i, value in enumerate(graph.outputs) if value in self._outputs}
        for vertex in self.painting.narrow:
            switch = self.classes[vertex].switch
            assert switch
            values.update(present(vertex.outputs[index] for index in switch.outputs))
            uses.update(vertex.use(index) for index in switch.inputs)
        stored, copied = self._constants()
        values |= stored
        filters = {} if self.options.choices.no_fold else self._filters(stored | copied)
        clamped = self.analysis.hazards.huge - values - copied
        return TypeAssignment(
            format=self.options.format,
            values=frozenset(values),
            uses=frozenset(uses),
            copied=frozenset(copied),
            clamped=frozenset(clamped),
            marking=frozenset(self.analysis.hazards.marking),
            filters=filters,
        )

    def _rulings(self) -> dict[Node, Ruling]:
        vertices: dict[Node, Vertex] = {}
        for vertex in self.classes:  # a node with ports counts as narrow if any of them is
            if vertex.node not in vertices or vertex in self.painting.narrow:
                vertices[vertex.node] = vertex
        return {node: self._ruling(node, vertices.get(node)) for node in self.analysis.model.graph.walk()}

    def _diagnostics(self) -> Iterator[Diagnostic]:
        graph, hazards = self.analysis.model.graph, self.analysis.hazards.vertices
        flag = "--force-narrow"
        if overridden := [v for v in self.classes if v in hazards and v in self.painting.narrow]:
            reasons = tuple(dict.fromkeys(hazards[vertex] for vertex in overridden))[:3]
            yield warning("hazard_overridden", overridden[0].node.id, count=len(overridden), reasons=reasons, flag=flag)
        forced = self.policy.forced - self.policy.kept
        if refused := [
            v for v, c in self.classes.items() if v.node in forced and not c.switch and v.kind != "Constant"
        ]:
            yield warning(
                "cannot_force",
                refused[0].node.id,
                count=len(refused),
                reason=self.classes[refused[0]].reason,
                flag=flag,
            )
        sides = ((graph.inputs, self._inputs), (graph.outputs, self._outputs))
        wide = (v.name for values, done in sides for v in values if v.type == FLOAT and v not in done)
        if left := tuple(filter(self.options.narrows, wide)):
            yield note(
                "io_stays_float32",
                flag="--narrow-all-io" if self.options.choices.narrow_all_io else "--narrow-io",
                names=left,
            )
        if defaults := sum(
            v.overridable and v.type == FLOAT and bool(v.weight and v.weight.is_large) for v in graph.inputs
        ):
            yield note("overridable_weights", count=defaults)

    def _interface(self) -> tuple[set[Value], set[Value]]:
        """The inputs and the outputs that become narrow."""
        graph, hazards = self.analysis.model.graph, self.analysis.hazards
        if not self._can_cast:
            return set(), set()

        def free(value: Value) -> bool:
            fixed = value.weight or value.sparse or value in hazards.exact or value in hazards.masks
            return value.type == FLOAT and self.options.narrows(value.name) and not fixed

        return set(filter(free, graph.inputs)), set(filter(free, graph.outputs))

    def _constants(self) -> tuple[set[Value], set[Value]]:
        """The constants to store in 16 bits, and the small ones to store in both types. A weight is stored once."""
        model = self.analysis.model
        outputs = (value for scope in model.graph.scopes() for value in scope.outputs)
        fused = (vertex for group in self.analysis.fused for vertex in group if vertex not in self.painting.narrow)
        exact = {*self.analysis.hazards.exact, *self.painting.exact_weights, *outputs}
        exact.update(value for vertex in fused for value in vertex.operands())
        stored, copied = set(), set()
        for value in model.values():
            if value.type != FLOAT or not (weight := value.constant) or value in self.analysis.hazards.marking:
                continue
            readers = self.painting.readers(value)
            wanted = readers.narrow or (self.options.stores_weights and self._can_cast)
            if (readers.narrow and not readers.wide) or (weight.is_large and wanted and value not in exact):
                stored.add(value)
            elif readers.narrow and not weight.is_large:
                copied.add(value)
        return stored, copied

    def _filters(self, rounded: set[Value]) -> dict[Value, Filters]:
        """The rounded constants that only Convs read, as their weights."""
        flow, found = self.analysis.flow, {}
        for conv in flow.of_kind("Conv"):
            weight, bias = conv.inputs[1], conv.node.input(2)
            if not weight or weight not in rounded or not weight.weight or len(dims := weight.weight.proto.dims) < 3:
                continue
            if all(reader.kind == "Conv" and reader.inputs[1] is weight for reader in flow.readers[weight]):
                levels, groups = self.options.user.levels.get(conv.node.id), conv.node.get("group", 1)
                found[weight] = Filters()
                if levels and len(levels.means) == groups * dims[1] and len(flow.readers[weight]) == 1:
                    held = bias.constant if bias and bias in rounded and conv in self.painting.narrow else None
                    means = np.array(levels.means, np.float32).reshape(groups, -1)
                    found[weight] = Filters(
                        means, levels.deviation, held.array() if held and held.size == dims[0] else None
                    )
        return found

    def _ruling(self, node: Node, vertex: Vertex | None) -> Ruling:
        format = self.options.format
        if vertex is None:
            if any(value.format is format for value in present((*node.inputs, *node.outputs))):
                return Ruling(format.name, Reason("already_narrow", about=(format.name,)))
            return Ruling("other", Reason("no_float32"))
        if node.kind == "Constant":
            if node.outputs[0] in self.assignment.values:
                return Ruling(format.name, Reason("constant_rounded"))
            return Ruling("float32", Reason("constant_exact"))
        classed = self.classes[vertex]
        if vertex in self.painting.narrow:
            return Ruling(format.name, classed.reason)
        left_over = _LEFT_OVER.get(classed.class_)
        return Ruling("float32", Reason(left_over, about=(format.name,)) if left_over else classed.reason)
