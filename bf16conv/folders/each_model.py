"""Takes every model of a folder through the pipeline, each with the options that apply to it."""

import filecmp
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bf16conv.config.kinds import is_path
from bf16conv.config.options import Options, resolve_options
from bf16conv.config.request import CHOICES, Request
from bf16conv.conversion.prepare import Preparer
from bf16conv.folders.encoder_decoder import EncoderDecoder, running_order
from bf16conv.folders.layout import contents, variants
from bf16conv.ir.graph import Model
from bf16conv.ir.io.load import load
from bf16conv.ir.io.save import Draft
from bf16conv.numerics.formats import FLOAT16, Format
from bf16conv.pipeline.advice import advise
from bf16conv.pipeline.attempts import choose_type, first_plan, try_in_memory
from bf16conv.pipeline.convert import deliver
from bf16conv.pipeline.diff import diff_models
from bf16conv.pipeline.publication import Publication, check_destinations, files_read
from bf16conv.report.data import FolderData, ReportData
from bf16conv.search.summary import Attempt
from bf16conv.support.collector import collector_paused
from bf16conv.support.diagnostics import Diagnostic, note
from bf16conv.support.errors import Error, Unmatched, refuse
from bf16conv.verify.check import Check
from bf16conv.verify.evaluator import Evaluator
from bf16conv.verify.gate import Gate


class Members:
    """The models of one folder. What an option names need only be in one of them."""

    def __init__(
        self,
        models: Mapping[Path, Model],
        options: Options,
        check: Check,
        in_float16: Callable[[Model], Iterable[str]] | None = None,
    ) -> None:
        """`in_float16` gives globs for the inputs and outputs that a float16 result's client expects in that type."""
        self.models, self.options, self._check, self._in_float16 = models, options, check, in_float16
        self._own_data = {name: own for name in models if (own := _with_own_data(check, name))}
        self._chosen: dict[Path, Attempt] = {}
        groups = self._groups()
        self._lacks = {name: list(self._unmatched(model, groups[name.parent])) for name, model in models.items()}
        for name in (name for name in models if self._own_data and name not in self._own_data):
            if not groups[name.parent].feeds(models[name]):
                raise Error(f"--data has a subfolder for some of the models, but none called {name.with_suffix('')}")
        lacking = [{each[:2] for each in own} for own in self._lacks.values()]
        refuse(each for own in self._lacks.values() for each in own if all(each[:2] in other for other in lacking))

    def choose_type(self) -> None:
        """Settles `--dtype auto`, with one type for all."""

        def try_all(options: Options, share: float) -> list[Attempt]:
            done: dict[Path, Attempt] = {}
            for name, evaluator, own in self.each(options, lambda name: done[name].candidate.model):
                done[name] = try_in_memory(evaluator, own, share)
            return [done[name] for name in self.models]

        if self.options.chooses_type and not self._check.request.no_verify:
            self._chosen = dict(zip(self.models, choose_type(try_all, self.options, self._check), strict=True))

    @property
    def format(self) -> Format:
        return next((each.candidate.options for each in self._chosen.values()), self.options).format

    def deliver(self, drafts: Mapping[Path, Draft], publication: Publication) -> dict[Path, ReportData]:
        def reopen(name: Path) -> Model:
            model = drafts[name].open(self.options.user.ops)
            model.target = self.options.target
            return model

        reports = {}
        for name, evaluator, own in self.each(self.options, reopen):
            plan = self._chosen.get(name) or first_plan(evaluator, own)
            result, reports[name] = deliver(plan, evaluator, own, drafts[name])
            publication.add_rules(result)
            publication.add_batches(name.with_suffix("").as_posix(), evaluator)
        return {name: reports[name] for name in self.models}

    def each(self, options: Options, converted: Callable[[Path], Model]) -> Iterator[tuple[Path, Evaluator, Options]]:
        """Gives each model's evaluator and options. `converted` loads a finished result, to feed the later models."""
        groups = self._groups()
        for name in running_order(self.models):
            model, lacks = self.models[name], self._lacks[name]
            own = options.choosing(**_without(options.choices, lacks, CHOICES))
            if self._in_float16 and own.format is FLOAT16:
                own = own.choosing(narrow_io=(*own.choices.narrow_io, *self._in_float16(model)))
            group, check = groups[name.parent], self._own_data.get(name)
            yield name, group.evaluator_for(model, _check_without(check or self._check, lacks), bool(check)), own
            groups[name.parent].add_converted(model, partial(converted, name))

    def _groups(self) -> dict[Path, EncoderDecoder]:
        parents = {name.parent for name in self.models}
        return {p: EncoderDecoder([m for n, m in self.models.items() if n.parent == p], self._check) for p in parents}

    def _unmatched(self, model: Model, group: EncoderDecoder) -> Iterator[Unmatched]:
        yield from self._check.unmatched(model, is_routed=group.holds(model))
        if (choices := self.options.choices).keep_fp32 or choices.force_narrow or choices.narrow_io:
            yield from Preparer(model, self.options).unmatched(self.options)


def _with_own_data(check: Check, model: Path) -> Check | None:
    """Takes a model's own subfolder of the data, where there is one, as --save-inputs writes them."""
    given = check.request.data
    inside = [Path(each, model.with_suffix("")) if is_path(each) else None for each in given]
    own = [folder if folder and os.path.isdir(folder) else None for folder in inside]
    if not any(own):
        return None
    data = tuple(folder or each for folder, each in zip(own, given, strict=True))
    return replace(Check.of(replace(check.request, data=data)), proves=check.proves)


def _without(holder: object, lacks: Collection[Unmatched], options: Iterable[str]) -> dict[str, Any]:
    """Gives these lists and tables without the names that a model lacks."""
    changes = {}
    for option in {each.option for each in lacks}.intersection(options):
        names, held = {each.name for each in lacks if each.option == option}, getattr(holder, option)
        kept = [name for name in held if name not in names]
        changes[option] = {name: held[name] for name in kept} if isinstance(held, Mapping) else tuple(kept)
    return changes


def _check_without(check: Check, lacks: Collection[Unmatched]) -> Check:
    check = check.asking(**_without(check.request, lacks, ("outputs", "shapes", "dims", "carry")))
    cannot_generate, gates = any(each.option == "generate" for each in lacks), []
    for gate in check.gate.each:
        limits = {name: n for name, n in gate.limits.items() if ("tolerance", name) not in (u[:2] for u in lacks)}
        if (limits or not gate.limits) and not (cannot_generate and gate.judges_generation):
            gates.append(replace(gate, limits=limits))
    if cannot_generate:
        check = replace(check.asking(generate=None), labels=None if check.gate.has("wer") else check.labels)
    return replace(check, gate=Gate.all_of(gates or [Gate(closeness=check.gate.closeness)]))


def diff_folders(original: Path, converted: Path, request: Request) -> FolderData:
    options, check = resolve_options(request), Check.of(request)
    names, twins = contents(original, but=converted).models, contents(converted).models
    if differing := sorted(set(names) ^ set(twins)):
        raise Error(f"{original} and {converted} hold different models: only one has {differing[0]}")
    models, others = load_all(original, names, options), load_all(converted, names, options)
    check_destinations(request, files_read([*models.values(), *others.values()], options, check))
    copied = [name for name in variants(models) if _is_copy(models[name], others[name])]
    options = options.choosing(keep_fp32=(), force_narrow=(), narrow_io=())  # a rule file's; nothing is converted
    members = Members({name: models[name] for name in names if name not in copied}, options, check)
    with Publication(request) as publication:
        reports = {}
        for name, evaluator, own in members.each(members.options, others.__getitem__):
            reports[name] = diff_models(evaluator, others[name], own)
            publication.add_batches(name.with_suffix("").as_posix(), evaluator)
        reports = {name: reports[name] for name in members.models}
        found = gather(original, converted, reports, listing("variants_not_compared", copied), request)
        publication.add_report(found)
    return found


def gather(
    original: Path, converted: Path, reports: Mapping[Path, ReportData], said: Iterable[Diagnostic], request: Request
) -> FolderData:
    # One model's own command would write over the folder's reports, so only the folder has a next step.
    models = {name.as_posix(): replace(report, next_step=None) for name, report in reports.items()}
    found = FolderData(original=str(original), converted=str(converted), models=models, diagnostics=tuple(said))
    return replace(found, next_step=advise(found, request))


def _is_copy(model: Model, other: Model) -> bool:
    files, twins = model.files(), other.files()
    return len(files) == len(twins) and all(map(partial(filecmp.cmp, shallow=False), files, twins))


def load_all(folder: Path, names: Iterable[Path], options: Options) -> dict[Path, Model]:
    with collector_paused():
        return {name: load(folder / name, options.user.ops, in_place=True) for name in names}


def listing(code: str, files: Iterable[Path]) -> tuple[Diagnostic, ...]:
    """Gives a note that names the files, if there are any."""
    names = tuple(file.as_posix() for file in files)
    return (note(code, files=names),) if names else ()
