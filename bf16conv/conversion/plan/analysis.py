"""What is true of a model whatever the rules say. A search plans many times from one analysis."""

from dataclasses import replace
from functools import cached_property

from bf16conv.config.options import Options
from bf16conv.conversion.plan.flow import Flow, Vertex
from bf16conv.conversion.plan.hazards import Context, Hazards, find_hazards
from bf16conv.conversion.plan.hazards.quantized import fused_groups
from bf16conv.conversion.plan.idioms import find_idioms
from bf16conv.conversion.plan.legality import Legality, affordable_runtimes
from bf16conv.conversion.plan.selection import Selection
from bf16conv.ir.graph import Model, Node
from bf16conv.ir.ops import RUNNING_BODIES, SEARCHES


class Analysis:
    def __init__(self, model: Model, options: Options) -> None:
        """Of the options, it reads only the format, the target and which outputs are to be narrow."""
        self.model, self._options = model, options
        self.flow = Flow(model)
        self.idioms = find_idioms(self.flow)
        self.selection = Selection(model, self.idioms)

    @cached_property
    def hazards(self) -> Hazards:
        outputs = [value for value in self.model.graph.outputs if not self._options.narrows(value.name)]
        return find_hazards(Context(self.flow, self.idioms, self._options.format, outputs, self._options.target))

    @cached_property
    def fused(self) -> list[list[Vertex]]:
        """The groups of vertices around quantized tensors, each of which must have one type."""
        return fused_groups(self.flow)

    @cached_property
    def legality(self) -> Legality:
        target, format = self._options.target, self._options.format
        others = affordable_runtimes(self.model, self.flow.vertices, self.fused, target, format)
        return Legality(self.model, replace(target, loads_on=others), format)

    @cached_property
    def sealed(self) -> dict[Node, Node]:
        """The nodes in the subgraphs of an op that we do not understand, each with that op. They stay float32."""
        owners = (
            node for node in self.model.graph.walk() if node.bodies and node.kind not in RUNNING_BODIES | SEARCHES
        )
        return {node: owner for owner in owners for body in owner.bodies.values() for node in body.walk()}
