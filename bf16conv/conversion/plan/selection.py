"""Finds the nodes that a user names: by glob, by `id:` or by predicate."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from bf16conv.config.request import Selector, flag_of
from bf16conv.config.rules import Globs, NodeInfo
from bf16conv.conversion.plan.idioms import Idioms
from bf16conv.ir.graph import Model, Node, Value, present
from bf16conv.ir.origins import made_by, source
from bf16conv.ir.selectors import EXACT
from bf16conv.ir.shapes import Shape, infer_shapes
from bf16conv.support.diagnostics import Diagnostic, warning
from bf16conv.support.errors import Unmatched, did_you_mean, nearest, printable

Index = dict[str, list[Node]]


class Selection:
    def __init__(self, model: Model, idioms: Idioms) -> None:
        self._model, self._idioms = model, idioms

    def nodes(self, selectors: Iterable[Selector]) -> set[Node]:
        """What a flag selects. Its globs match ids, ops and idioms."""
        found: set[Node] = set()
        for selector in selectors:
            if isinstance(selector, str):
                found.update(self._matching(selector, self._by_id, self._by_op))
            else:
                found.update(node for node in self._model.graph.walk() if selector(self.info(node)))
        return found

    def named(self, patterns: Iterable[str]) -> set[Node]:
        """What a rule's `node` matcher selects."""
        return {node for pattern in patterns for node in self._matching(pattern, self._by_id, self._by_origin_op)}

    def unmatched(self, option: str, selectors: Iterable[Selector]) -> Iterator[Unmatched]:
        for pattern in (selector for selector in selectors if isinstance(selector, str)):
            if not self.nodes([pattern]) and not self.was_folded(pattern):
                text = f"{flag_of(option)} {pattern!r} matches no node, op or idiom in {self._model.label}."
                yield Unmatched(option, pattern, text + did_you_mean(self.nearest(pattern)))

    def ambiguous(self, option: str, selectors: Iterable[Selector]) -> Iterator[Diagnostic]:
        """Warns of each id that selects more than its node."""
        for pattern in (selector for selector in selectors if isinstance(selector, str) and selector in self._by_id):
            if others := len(self.nodes([pattern]).difference(self._by_id[pattern])):
                yield warning("id_selects_more", pattern, flag=flag_of(option), others=others)

    def was_folded(self, pattern: str) -> bool:
        """Whether it names the op of a node that was folded away."""
        return Globs(pattern).match(op for node in self._model.graph.walk() for _, op in node.folded)

    def nearest(self, pattern: str, *, ops_only: bool = False) -> tuple[str, ...]:
        return nearest(
            pattern.removeprefix(EXACT).strip("*"), sorted({*(() if ops_only else self._by_id), *self._by_op})
        )

    def info(self, node: Node) -> NodeInfo:
        attributes = {name: node.get(name) for name in node.attributes}
        inputs, outputs = (
            tuple(self._shapes.get(v) if v else None for v in side) for side in (node.inputs, node.outputs)
        )
        weights = present(dict.fromkeys(map(_stored_behind, node.inputs)))
        return NodeInfo(
            id=node.id,
            op=node.op,
            domain=node.domain,
            idioms=self._idioms.of(node),
            attributes=attributes,
            input_shapes=inputs,
            output_shapes=outputs,
            weight_elements=sum(value.weight.size for value in weights if value.weight),
        )

    @cached_property
    def _shapes(self) -> dict[Value, Shape]:
        return infer_shapes(self._model)

    def _matching(self, pattern: str, *indices: Index) -> list[Node]:
        if pattern.startswith(EXACT):
            wanted = pattern.removeprefix(EXACT)
            if exact := self._by_id.get(wanted) or self._by_printed_id.get(wanted):
                return exact
        glob = Globs(pattern)
        names = ((index, name) for index in indices for name in (index if glob.is_wild else [pattern]))
        return [node for index, name in names if glob.match([name]) for node in index.get(name, ())]

    @cached_property
    def _by_id(self) -> Index:
        """A call's or an expanded node's id selects the nodes that replaced it, and a folded node's the one it went
        into.
        """
        return self._index(lambda node: (node.id, *node.origin_ids, *(name for name, _ in node.folded)))

    @cached_property
    def _by_printed_id(self) -> Index:
        return {printable(name): nodes for name, nodes in self._by_id.items() if not name.isprintable()}

    @cached_property
    def _by_op(self) -> Index:
        return self._index(lambda node: {node.op, node.kind, *self._idioms.of(node), *node.origin_ops})

    @cached_property
    def _by_origin_op(self) -> Index:
        return self._index(lambda node: node.origin_ops)

    def _index(self, names: Callable[[Node], Iterable[str]]) -> Index:
        index = defaultdict(list)
        for node in self._model.graph.walk():
            for name in names(node):
                index[name].append(node)
        return dict(index)


def _stored_behind(value: Value | None) -> Value | None:
    """A floating constant, also behind a Cast or a Transpose, as a tied weight is."""
    moved = made_by(value, "Transpose")
    origin = source(moved.inputs[0] if moved else value)
    return origin if origin and origin.weight and origin.is_real else None
