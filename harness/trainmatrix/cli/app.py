"""The list of commands."""

from typing import Annotated

import typer

from trainmatrix import __version__
from trainmatrix.cli import bisect, build, clean, compare, doctor, init, merge, plan, report, run, selftest, shell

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


app.command()(run.run)
app.command()(plan.plan)
app.command()(build.build)
app.command()(report.report)
app.command()(merge.merge)
app.command()(compare.compare)
app.command()(bisect.bisect)
app.command()(selftest.selftest)
app.command()(doctor.doctor)
app.command()(init.init)
app.command()(shell.shell)
app.command()(clean.clean)
