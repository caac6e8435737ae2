"""Owns one model's batches and its float32 outputs, and decides whether a result is accurate enough.

Whatever needs a run asks it, so the data is read once and the original is run once.
"""

import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, cached_property
from operator import methodcaller

import numpy as np

from bf16conv.backends.interface import Backend, Emulation, Feed, Outputs, Session
from bf16conv.backends.registry import REAL_RUNTIMES
from bf16conv.backends.runtime import Runtime
from bf16conv.blame.layers import Layers
from bf16conv.data.batches import Batch
from bf16conv.data.digest import hash_batch
from bf16conv.data.export import Export
from bf16conv.data.raw.samples import Tally
from bf16conv.data.replay import Replay, size_of
from bf16conv.ir.graph import Model
from bf16conv.ir.ops import NOISE_SOURCES
from bf16conv.ir.state import find_decoder
from bf16conv.numerics.formats import BFLOAT16, FLOAT16, FORMATS
from bf16conv.passes.widen import widened
from bf16conv.steps.continuation import token_rules
from bf16conv.steps.forcing import can_force, lengthen
from bf16conv.steps.lockstep import Lockstep, Wanted, run_alone
from bf16conv.steps.stepping import ONCE, Decoding, Stepping
from bf16conv.support import progress
from bf16conv.support.errors import Error, ExecutionError, NoKernelError, refuse
from bf16conv.verify.budget import Budget, Deadline
from bf16conv.verify.check import Check
from bf16conv.verify.comparison import Comparison, Measures, compare
from bf16conv.verify.findings import Judgement, judge
from bf16conv.verify.gate import Gate
from bf16conv.verify.generation import Generating, Route
from bf16conv.verify.texts import Wording

REMEMBERED_BYTES = 1 << 30  # of the original's outputs
_CONTINUED, _LONGEST_TEXT = 32, 256  # tokens


class Evaluator:
    def __init__(
        self,
        original: Model,
        check: Check,
        read: Callable[[], Iterable[Batch]] | None = None,
        route: Route | None = None,
    ) -> None:
        """In an encoder-decoder, `read` makes the batches from the models before, and `route` generates through all."""
        refuse(check.unmatched(original, is_routed=route is not None))
        check.sizing.check(original)
        check = check if route else check.as_far_as_computed(original)
        self.original, self.check, self.gate = original, check, check.gate
        self.outputs = check.compared(check.emulator.runnable(original))
        self._read, self._route = read, route
        self._for_trials = cache(methodcaller("for_trials"))
        self._runs_original: dict[str, bool] = {}
        self._remembered: dict[tuple[int, int], tuple[Batch, Outputs]] = {}
        self._room = REMEMBERED_BYTES * check.rereads
        self.deadline = Deadline(check.request.max_seconds)
        # A tuned model that is not verified is of no use, so there the limit ends only the search.
        self._limit = Deadline(None) if check.request.tune else self.deadline
        self.budget = Budget(self.deadline)
        self.tally = Tally()
        self.data_digest: str | None = None  # once all the batches have been read

    def in_time(self) -> AbstractContextManager[None]:
        """Raises OutOfTime in the block, once the user's time limit has passed."""
        return progress.listening(self._limit.check)

    @cached_property
    def reference(self) -> Emulation:
        (reference := open_reference(self.original, self.check)).counts_work = True
        return reference

    @cached_property
    def stored(self) -> Replay[Batch]:
        return Replay(self._read_batches(), again=self._read_batches)

    @property
    def batches(self) -> Iterable[Batch]:
        """They stream if nothing needs them twice."""
        return self.stored if self.check.rereads else self._read_batches()

    def runnable(self, model: Model) -> Model:
        """Gives as much of a converted model as can be computed of the original."""
        part = self.check.emulator.runnable(model)
        if part is not model and not {*self.outputs} <= {value.name for value in part.graph.outputs}:
            raise NoKernelError(f"no kernel computes {self.check.emulator.unknown_nodes(model)[0].kind}")
        return part

    def engines_for(self, model: Model) -> list[Backend]:
        """Lists what a model must hold on. An engine that lacks the file's arithmetic cannot pass it alone."""
        engine, emulator, target = self.check.engine, self.check.emulator, model.target
        runtime = REAL_RUNTIMES.get(target.name if target else "")
        if not self.check.request.engine and engine is emulator and runtime and self._can_measure(runtime, model):
            return [runtime]
        is_other = bool(target and target.kernels is not None and target.name != engine.name and runtime is not engine)
        lacks_it = engine.how == "measured" and (is_other or any(engine.accuracy_caveats(narrow_type(model))))
        return [engine, emulator] if lacks_it else [engine]

    def _can_measure(self, runtime: Runtime, model: Model) -> bool:
        """What a runtime makes of float32 nodes depends on its fusions, so where it narrows them, it is measured."""
        narrows = model.target and model.target.float32 and model.target.float32.computed_in != "tf32"
        if not (narrows and runtime.is_installed()) or any(runtime.accuracy_caveats(narrow_type(model))):
            return False
        if runtime.name not in self._runs_original:
            is_random = any(node.kind in NOISE_SOURCES for node in self.original.graph.walk())
            self._runs_original[runtime.name] = False
            with suppress(Error), runtime.in_float32().open(self.reference.model) as session:
                self._runs_original[runtime.name] = (
                    not is_random and self.check.rereads and bool(session.run(self.typical_feed()))
                )
        return self._runs_original[runtime.name]

    def stepping(self, *, brief: bool = False) -> Stepping:
        if not (decoder := find_decoder(self.original) if self.check.carry is ONCE else None):
            return self.check.carry
        generates_alone = self.check.generates and not self._route
        return Decoding(
            decoder, None if brief else self._most_tokens if generates_alone else self.check.request.generate
        )

    def expected(self, batch: Batch, step: int, feed: Feed) -> Generator[Wanted, Outputs, Outputs]:
        """Gives the original's outputs at one step of a batch, and remembers them while they fit in memory."""
        if (id(batch), step) in self._remembered:
            return self._remembered[id(batch), step][1]
        outputs = yield Wanted(self.reference, feed)
        self.remember(batch, step, outputs)
        return outputs

    def remember(self, batch: Batch, step: int, outputs: Outputs) -> None:
        self._room -= 0 if (id(batch), step) in self._remembered else size_of(outputs) + batch.nbytes
        if self._room >= 0:
            self._remembered[id(batch), step] = batch, outputs  # holding the batch keeps its id from being reused

    def typical_feed(self) -> Feed:
        """Gives one run's inputs. A decoder's have a filled cache: an empty one contradicts the axes of its name."""
        batch, stepping = next(iter(self.batches)), self.stepping()
        if isinstance(stepping, Decoding) and not all(map(np.size, batch.feed.values())):
            with suppress(ExecutionError):
                outputs = run_alone(self.expected(batch, 0, batch.feed))
                return stepping.next_feed(batch, next(stepping.steps(batch)), batch.feed, outputs, outputs)
        return batch.feed

    def compare(
        self,
        session: Session,
        batches: Iterable[Batch] | None = None,
        *,
        brief: bool = False,
        tracer: Layers | None = None,
    ) -> Comparison:
        """Runs a converted model against the original. A `brief` run scores no task and generates no text."""
        measures = Measures(outputs=self.outputs, gate=self._gate(brief), stepping=self.stepping(brief=brief))
        if not brief:
            labels = None if self.gate.has("wer") else self.check.labels
            measures = replace(measures, labels=labels, generating=self._generating, tracer=tracer)
        return compare(self.reference, self.expected, session, self.batches if batches is None else batches, measures)

    def try_model(
        self,
        model: Model,
        batches: Replay[Batch] | list[Batch] | None = None,
        *,
        brief: bool = False,
        on: Backend | None = None,
    ) -> Comparison:
        """Compares a model that is not to be published. Of several engines, the worst result counts."""
        found = []
        for engine in [on] if on else self.engines_for(model):
            self.budget.spend(batches=len(self.stored if batches is None else batches) if self.check.rereads else 1)
            with self._for_trials(engine).open(self.runnable(model)) as session:
                found.append(self.compare(session, batches, brief=brief))
        return (
            max(found, key=lambda each: (self.judge(each, brief=brief).excess, each.error)) if found[1:] else found[0]
        )

    def judge(self, found: Comparison, *, brief: bool = False) -> Judgement:
        return judge(self._gate(brief), found, synthetic=self.check.is_synthetic)

    def _read_batches(self) -> Iterable[Batch]:
        batches = self.tally.counting(self._read() if self._read else self.check.read(self.reference))
        stepping, batches = self.stepping(), self._hashing(batches) if self.check.proves else batches
        scores_the_prompt = any(gate.judges_a_task and not gate.judges_generation for gate in self.gate.each)
        scores_the_prompt |= bool(self.check.labels) and not self.gate.has("wer")
        if self._route or scores_the_prompt or not (isinstance(stepping, Decoding) and can_force(stepping)):
            return batches
        ends = token_rules(Export.of(self.original)).ends
        tasks = ((lengthen(batch, stepping, ends, self.reference, self.expected), batch.nbytes) for batch in batches)
        steps = Lockstep(tasks, together=self.reference.streams, name="Generating with the original")
        return itertools.chain.from_iterable(steps)

    def _hashing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        digest = hashlib.sha256()
        for batch in batches:
            hash_batch(batch.held, digest.update)
            yield batch
        self.data_digest = digest.hexdigest()

    def _gate(self, brief: bool) -> Gate:
        return Gate.all_of(gate for gate in self.gate.each if not gate.judges_a_task) if brief else self.gate

    @cached_property
    def _generating(self) -> Generating | None:
        if not self.check.generates:
            return None
        export, counts_words = Export.of(self.original), self.gate.has("wer")
        wording = Wording.of(export, counts_words, self.check.labels if counts_words else None)
        return Generating(count=self._most_tokens, ends=token_rules(export).ends, route=self._route, wording=wording)

    @cached_property
    def _most_tokens(self) -> int:
        """A transcript or a translation ends by itself. A prompt's continuation need not."""
        if self.check.request.generate or not self._route:
            return self.check.request.generate or _CONTINUED
        return token_rules(Export.of(self.original)).longest or _LONGEST_TEXT


def open_reference(original: Model, check: Check) -> Emulation:
    """Opens a model in float32, whatever 16-bit types it has itself."""
    return check.emulator.open(replace(widened(original, FORMATS.values(), outputs_too=True), target=None))


def narrow_type(model: Model) -> str:
    formats = {value.format for value in model.values()}
    return (FLOAT16 if FLOAT16 in formats and BFLOAT16 not in formats else BFLOAT16).name


def distinct(*batches: Iterable[Batch]) -> list[Batch]:
    return list({id(batch): batch for batch in itertools.chain(*batches)}.values())
