"""Lines on what the user's task shows: scores, neighbours, tokens and texts. The terminal and the page share them."""

from collections.abc import Iterator

from bf16conv.report.numbers import counted
from bf16conv.verify.comparison import Comparison
from bf16conv.verify.generation import Generation
from bf16conv.verify.neighbours import Neighbours
from bf16conv.verify.task import Flip, TaskScore
from bf16conv.verify.texts import Texts, Words


def in_full(found: Comparison) -> Iterator[str]:
    for task in found.tasks:
        yield _task_line(task)
    if found.neighbours:
        yield _neighbours_line(found.neighbours)
    if generation := found.generation:
        yield _generation_line(generation)
        if generation.words:
            yield _words_line(generation.words)


def _task_line(task: TaskScore) -> str:
    if task.samples is None:
        figures = (_both(each.name, each.original, each.converted) for each in task.figures)
        return "; ".join([_both(task.name, task.original, task.converted), *figures])
    if task.flips is None:
        return f"{task.name}: {task.converted:.2%} agree{_figures(task)}"
    scores = f"{task.original:.2%} in float32, {task.converted:.2%} converted"
    return f"{task.name}: {scores}; {task.flips:,} of {task.samples:,} samples flipped"


def _figures(task: TaskScore) -> str:
    """The converted model's."""
    listed = ", ".join(f"{each.name} {_number(each.converted)}" for each in task.figures)
    return f" ({listed})" * bool(listed)


def _neighbours_line(near: Neighbours) -> str:
    pooled = f", pooled by {near.pooling}" if near.pooling else ""
    pooled += "".join(f", then {module}" for module in near.modules)
    return (
        f"recall: {near.recall:.2%} of the {counted(near.nearest, 'nearest neighbour')} stay, "
        f"{f'for {near.queries:,} queries ' * (near.queries < near.samples)}"
        f"among {near.samples:,} samples ({near.output}{pooled})"
    )


def _generation_line(generation: Generation) -> str:
    if generation.by_frames:
        return f"{generation.agreeing:,} of {generation.tokens:,} frames agree; KL divergence {generation.kl:.3g}"
    text = f"{generation.agreeing:,} of {generation.tokens:,} next tokens agree; KL divergence {generation.kl:.3g}"
    text = "End to end, " * generation.end_to_end + text
    if generation.first_difference is None:
        return f"{text}; free running gives the same tokens"
    place = f"token {generation.first_difference}, in {generation.first_difference_in}"
    return f"{text}; free running first differs at {place}"


def _words_line(words: Words) -> str:
    if words.transcribed:
        return f"wer: {words.original:.2%} in float32, {words.converted:.2%} converted, on {words.count:,} words"
    return f"wer: {words.converted:.2%} against float32's {words.count:,} words"


def differing_texts(generation: Generation | None) -> list[Texts]:
    return [texts for texts in generation.texts if texts.original != texts.converted] if generation else []


def in_short(found: Comparison) -> Iterator[str]:
    """For one line of a folder's report."""
    for task in found.tasks:
        form = ".4g" if task.samples is None else ".2%"
        yield f"{task.name} {task.original:{form}} -> {task.converted:{form}}{_figures(task)}"
    if found.neighbours:
        yield f"recall {found.neighbours.recall:.2%}"
    if generation := found.generation:
        unit = "frames" if generation.by_frames else "tokens"
        yield f"{generation.agreeing} of {generation.tokens} {unit} agree" + " end to end" * generation.end_to_end
    if generation and (words := generation.words):
        yield (
            "wer " + f"{words.original:.2%} -> " * words.transcribed + f"{words.converted:.2%} on {words.count:,} words"
        )


def _both(name: str, original: float, converted: float) -> str:
    return f"{name}: {_number(original)} in float32, {_number(converted)} converted"


def _number(figure: float) -> str:
    return f"{figure:,}" if isinstance(figure, int) else f"{figure:.4g}"


def flip_line(flip: Flip) -> str:
    place = flip.sample if flip.sample and len(flip.index) == 1 else f"{flip.batch} {list(flip.index)}"
    return f"{place}: {flip.original} became {flip.converted}; the label is {flip.label}"
