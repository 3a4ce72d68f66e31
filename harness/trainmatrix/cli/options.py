"""Options that several commands share. They default to None, which leaves the choice to `load_settings`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_WHAT, _WHERE, _HOW = "What to run", "What to run it on", "How to run it"

Patterns = Annotated[
    list[str] | None,
    Argument(metavar="[PATTERN]...", help="suite/strategy/precision/devices, with globs. Missing parts mean *."),
]
Suites = Annotated[
    list[Path] | None,
    Option(
        "--suites",
        metavar="DIR",
        help="A suite or a folder of suites, in place of the built-in ones. Repeatable.",
        rich_help_panel=_WHAT,
    ),
]
Keyword = Annotated[
    str | None, Option("-k", metavar="EXPR", help="Only these checks, as in pytest.", rich_help_panel=_WHAT)
]
Quick = Annotated[
    bool | None,
    Option(
        "--quick/--no-quick",
        help="Few cells that still cover each suite's strategies, precisions and device counts.",
        rich_help_panel=_WHAT,
    ),
]
Shard = Annotated[
    str | None,
    Option("--shard", metavar="K/N", help="A deterministic, balanced share of the plan.", rich_help_panel=_WHAT),
]
Resume = Annotated[bool, Option("--resume", help="Finish the latest run.", rich_help_panel=_WHAT)]
Failed = Annotated[bool, Option("--failed", help="Run the latest run's failed cells again.", rich_help_panel=_WHAT)]

Runtime = Annotated[
    str | None,
    Option(
        "--runtime",
        metavar="auto|docker|venv|current",
        help="Where packages live. auto takes Docker when an engine answers, else venv.",
        rich_help_panel=_WHERE,
    ),
]
Accelerator = Annotated[
    str | None,
    Option(
        "--accelerator",
        metavar="auto|cuda|cpu|mps",
        help="auto takes CUDA when a GPU is usable, else the CPU.",
        rich_help_panel=_WHERE,
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option(
        "--with",
        metavar="REQUIREMENT",
        help="Override or add a package: a version, wheel, folder or git URL. Repeatable.",
        rich_help_panel=_WHERE,
    ),
]
Env = Annotated[
    list[str] | None,
    Option(
        "--env",
        metavar="NAME=VALUE",
        help="Set in every cell, and in its worker before any import. Repeatable.",
        rich_help_panel=_WHERE,
    ),
]
BaseImage = Annotated[
    str | None, Option("--base-image", metavar="IMAGE", help="The image to build on.", rich_help_panel=_WHERE)
]
Cuda = Annotated[
    str | None, Option("--cuda", metavar="VERSION", help="The CUDA version to build on.", rich_help_panel=_WHERE)
]
Ray = Annotated[
    str | None,
    Option(
        "--ray",
        metavar="ADDRESS",
        help="Spread the cells over this Ray cluster: auto, HOST:PORT or ray://HOST:PORT.",
        rich_help_panel=_WHERE,
    ),
]

Results = Annotated[
    Path | None,
    Option("--results", metavar="DIR", help="Where runs are kept. Default: results.", rich_help_panel=_HOW),
]
Jobs = Annotated[
    int | None,
    Option("--jobs", "-j", metavar="N", help="Cells at once. Default: what fills the machine.", rich_help_panel=_HOW),
]
Timeout = Annotated[
    float | None,
    Option("--timeout", metavar="SECONDS", help="The limit for a cell, in place of its suite's.", rich_help_panel=_HOW),
]
Retries = Annotated[
    int | None,
    Option(
        "--retries", metavar="N", help="More attempts for a cell that goes wrong. Default: 0.", rich_help_panel=_HOW
    ),
]
Isolate = Annotated[
    bool | None,
    Option("--isolate/--no-isolate", help="A new container or interpreter for each cell.", rich_help_panel=_HOW),
]
Seed = Annotated[
    int | None,
    Option("--seed", metavar="N", help="Another draw of the workload's weights and data.", rich_help_panel=_HOW),
]
Strict = Annotated[
    bool | None,
    Option("--strict/--no-strict", help="A cell that is skipped or flaky fails the run.", rich_help_panel=_HOW),
]
