"""What a request asks of a check, with all that it names loaded once: the backends, the data and the metrics."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bf16conv.backends.emulator.runner import Emulator
from bf16conv.backends.interface import Backend, Emulation
from bf16conv.backends.registry import backends_for
from bf16conv.config import user_code
from bf16conv.config.kinds import is_path
from bf16conv.config.request import DEFAULT_STEPS, EVERY_OUTPUT, Request
from bf16conv.config.rules import Globs
from bf16conv.data.batches import Batch, batches, fitted_batches
from bf16conv.data.export import Export
from bf16conv.data.labels import ClassNames, is_label_file, numbered, with_labels
from bf16conv.data.raw.finding import has_sentences, raw_data, sentence_batches
from bf16conv.data.raw.media import SUBFOLDER
from bf16conv.data.raw.samples import RawData
from bf16conv.data.sources import Data, data_files, from_function, replayable
from bf16conv.ir.graph import Model
from bf16conv.ir.state import find_decoder
from bf16conv.steps.stepping import ONCE, Carry
from bf16conv.support.errors import Error, Unmatched, suggest
from bf16conv.synthetic.accepted import synthetic_batches
from bf16conv.synthetic.sizes import Sizing
from bf16conv.verify.gate import Gate


@dataclass(frozen=True, kw_only=True)
class Check:
    """It serves every model of a folder."""

    request: Request
    emulator: Emulator  # runs the original, in true float32 on the CPU, and every probe
    engine: Backend  # runs the converted model
    sources: tuple[Data | RawData, ...]
    gate: Gate
    labels: str | None  # their key in a batch
    files: tuple[Path, ...]  # the user's data and code
    rereads: bool  # the batches are needed more than once
    proves: bool = True  # the report gives the hashes of its files and data

    @classmethod
    def of(cls, request: Request, *, rereads: bool = True) -> "Check":
        gate, labels = Gate.of(request), request.labels
        label_file = labels if labels and is_label_file(labels) else None
        column = None if label_file else labels or (SUBFOLDER if gate.has("accuracy") else None)
        named = [each for each in (*request.data, *request.metric) if is_path(each)]
        files = [*filter(None, map(user_code.file_of, named)), *map(Path, filter(None, [label_file]))]
        if path := request.recorded:
            files += path.iterdir() if path.is_dir() else [path]
        sources: list[Data | RawData] = []
        for data in request.data:
            if is_path(data) and user_code.file_of(data):
                sources.append(from_function(str(data)))
            elif raw := raw_data(data, column, request.generate or 0):
                sources.append(raw)
                labels, files = labels or column, [*files, *raw.files()]
            else:
                sources.append(replayable(data) if rereads else data)
                files += data_files(data)
        if gate.has("accuracy") and not labels:
            raise Error("--metric accuracy needs --labels: the labels' name in the data, or a .npy file of them")
        emulator, engine = backends_for(request.engine, request.kernels)
        return cls(
            request=request,
            emulator=emulator,
            engine=engine,
            sources=tuple(sources),
            gate=gate,
            labels=labels,
            files=tuple(files),
            rereads=rereads,
        )

    @property
    def is_synthetic(self) -> bool:
        """Whether the inputs are not the user's: random values, or our built-in sentences."""
        return not self.sources

    @property
    def generates(self) -> bool:
        return bool(self.request.generate) or self.gate.has("wer")

    @property
    def sizing(self) -> Sizing:
        return Sizing(self.request.shapes, self.request.dims)

    @property
    def carry(self) -> Carry:
        return Carry(self.request.carry, self.request.steps or DEFAULT_STEPS) if self.request.carry else ONCE

    def compared(self, model: Model) -> list[str]:
        """Lists the names of the outputs to compare."""
        chosen = Globs(self.request.outputs or "*")
        return [name for name in dict.fromkeys(value.name for value in model.graph.outputs) if chosen.match([name])]

    def unmatched(self, model: Model, *, is_routed: bool = False) -> Iterator[Unmatched]:
        """Finds what the request names and the model lacks. A model that `is_routed` generates through others."""
        outputs, names = [value.name for value in model.graph.outputs], [EVERY_OUTPUT, *self.compared(model)]
        for glob in (glob for glob in self.request.outputs if not Globs(glob).match(outputs)):
            text = f"--outputs {glob!r} matches no output of {model.label}.{suggest(glob, outputs)}"
            yield Unmatched("outputs", glob, text)
        for name in (name for gate in self.gate.each for name in gate.limits if name not in names):
            text = f"the tolerance names {name!r}, which is no output.{suggest(name, names)}"
            yield Unmatched("tolerance", name, text)
        yield from self.carry.unmatched(model)
        yield from self.sizing.unmatched(model)
        decoder = find_decoder(model) if self.request.dims or self.generates else None
        for name in () if self.is_synthetic or decoder else self.request.dims:
            yield Unmatched("dims", name, "--dim sizes synthetic inputs, so it cannot go with --data")
        is_decoder = is_routed or (decoder and decoder.logits and not decoder.tokens.is_real)
        if self.generates and not is_decoder and (self.request.generate or not Export.of(model).is_for("CTC")):
            needs = "token ids and a key-value cache as inputs, and logits and the extended cache as outputs"
            flag = "--generate" if self.request.generate else "--metric wer"
            text = f"{flag}: {model.label} is no decoder with {needs}. For an encoder-decoder, give its folder"
            yield Unmatched("generate", "", text + "; a CTC model needs its config.json beside it" * ("wer" in flag))

    def as_far_as_computed(self, model: Model) -> "Check":
        """Lets the check end before an op that has no kernel, unless it needs the model's own outputs."""
        needs_outputs = self.labels or self.request.recorded or self.request.carry or self.request.outputs
        if needs_outputs or any(gate.judges_a_task for gate in self.gate.each):
            return self
        if not self.emulator.unknown_nodes(model) or find_decoder(model):
            return self
        emulator = Emulator(self.emulator.engine, cuts=True)
        return replace(self, emulator=emulator, engine=emulator if self.engine is self.emulator else self.engine)

    def asking(self, **changes: object) -> "Check":
        """Changes options that name no data, metric or engine."""
        return replace(self, request=replace(self.request, **changes))  # type: ignore[arg-type]

    def read(self, reference: Emulation) -> Iterable[Batch]:
        """Reads the user's batches for a model, or makes up some that the reference accepts."""
        if self.sources:
            model = reference.model
            read = numbered(self._read_one(source, model) for source in self.sources)
            if not (self.labels and is_label_file(self.labels)):
                return (batch for batch, _ in read)
            are_texts = self.gate.has("wer") or any("string" in (value.type or "") for value in model.graph.outputs)
            return with_labels(read, self.labels, None if are_texts else ClassNames(Export.of(model)))
        if self.wants_sentences(reference.model):
            # For example, the extra is not installed; the report then says that the tokenizer was not used.
            with suppress(Error):
                sentences = sentence_batches(reference.model)
                reference.run(sentences[0].feed)
                return sentences
        return synthetic_batches(reference, self.sizing)

    def wants_sentences(self, model: Model) -> bool:
        return self.is_synthetic and not (self.request.shapes or self.request.dims) and has_sentences(model)

    def _read_one(self, source: Data | RawData, model: Model) -> Iterator[Batch]:
        if isinstance(source, RawData):
            return fitted_batches(model, source.batches(model), self.request.dims)
        return batches(model, source, self.request.dims)
