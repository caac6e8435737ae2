"""Running totals, which stop growing at 256 times their step."""

from bf16conv.model.graph import Node, Value
from bf16conv.model.ops import HEAVY, MOVERS, RECURRENT
from bf16conv.plan.flow import Step
from bf16conv.plan.hazards.findings import Back, Hazards, at

_ACCUMULATING = {"Add", "Sub", "Sum", "Mean", "Mul", "Div", "ReduceSum", "Gemm"}


def find(hazards: Hazards) -> None:
    carried: dict[Node, list[Step]] = {}
    for step in hazards.flow.steps:
        if step.port and step.port.carried and step.results():
            carried.setdefault(step.node, []).append(step)
        elif step.kind in {"ScatterElements", "ScatterND"} and step.node.get("reduction") in {"add", "mul", "mean"}:
            hazards.pin(step, f"running total in {at(step.node)}")  # runtimes add in the tensor's own type
    for loop, ports in carried.items():
        if RECURRENT.intersection(loop.origins):
            for port in ports:
                hazards.keep_exact(port.outputs, f"state carried by {at(loop)}", Back.TO_HEAVY)
        else:
            _totals(hazards, loop, ports)


def _totals(hazards: Hazards, loop: Node, ports: list[Step]) -> None:
    """Pin the paths between iterations that accumulate. A state that only moves, as a cache does, is free."""
    flow, reason = hazards.flow, f"running total carried by {at(loop)}"
    inside = {loop, *loop.bodies["body"].walk()}

    def light(step: Step) -> bool:
        return step.node in inside and step.kind not in HEAVY

    def adds(step: Step, value: Value) -> bool:
        return light(step) or (step.kind == "Gemm" and step.node.input(2) is value)

    forward = flow.downstream((v for port in ports for v in port.results()), adds)
    backward = flow.upstream(
        (v for port in ports for v in port.inputs[1:] if v), lambda s: not forward.keys().isdisjoint(s.results())
    )
    on_cycle = {value for value in forward if value in backward and value in flow.maker}
    sums = [value for value in forward if value in on_cycle and flow.maker[value].kind in _ACCUMULATING]

    def cycles(step: Step) -> bool:
        return not on_cycle.isdisjoint(step.results())

    for value in (*flow.downstream(sums, lambda step, _: cycles(step)), *flow.upstream(sums, cycles)):
        if value in on_cycle:
            hazards.pin(step := flow.maker[value], reason)
            hazards.exact.update(step.results())
            if step.port or step.kind in MOVERS:
                hazards.keep_exact(step.inputs[:1], reason, Back.UNLEARNED)
