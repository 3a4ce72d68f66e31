"""The list of commands."""

from typing import Annotated

import typer

from trainmatrix import __version__
from trainmatrix.cli import building, investigating, reading, running, scanning, upkeep
from trainmatrix.cli.options import with_settings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trainmatrix {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def trainmatrix(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Does distributed training still compute the right thing on your stack?"""


for command in (
    *(
        running.run,
        running.check,
        running.plan,
        scanning.scan,
        building.build,
        reading.report,
        reading.merge,
        reading.compare,
    ),
    *(investigating.bisect, investigating.repro, investigating.selftest),
    *(upkeep.doctor, upkeep.init, running.shell, upkeep.clean),
):
    app.command()(with_settings(command))
