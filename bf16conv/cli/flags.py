"""The options that commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from bf16conv.cli.shell import log_to_stderr
from bf16conv.config.request import OPTIONS, flag_of

Command = TypeVar("Command", bound=Callable[..., Any])
_VERBOSE = "bf16conv.verbose"
PATH = click.Path(path_type=Path, readable=False)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def declared(*names: str) -> Callable[[Any], Any]:
    """Gives the flags of these options. One that is not typed is None, so that a rule file's value can apply."""
    return _together(*map(_flag, names))


def _flag(name: str) -> Callable[[Any], Any]:
    spec, form = OPTIONS[name], OPTIONS[name].kind.form
    help = f"{spec.help}  [default: {spec.default}]" if spec.default else spec.help
    if form == "switch" or name == "external_data":
        return click.option(
            flag_of(name) + "/--single-file" * (form != "switch"), is_flag=True, default=None, help=help
        )

    def parsed(ctx: click.Context, parameter: click.Parameter, given: Any) -> Any:
        try:
            if form == "one":
                return None if given is None else spec.kind.parse(given)
            return (dict if form == "table" else tuple)(map(spec.kind.parse, given)) or None
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(
        *["-o"] * (name == "output"),
        flag_of(name),
        name,
        multiple=form != "one",
        type=click.Choice(spec.values) if spec.values else None,
        callback=parsed,
        metavar=spec.metavar,
        help=help,
    )


def _log_to_stderr(ctx: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        ctx.with_resource(log_to_stderr())
        ctx.meta[_VERBOSE] = True


def is_verbose() -> bool:
    """The flag may stand before the command or after it."""
    return _VERBOSE in click.get_current_context().meta


verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_log_to_stderr,
    help="Print the whole report, and log each step.",
)
