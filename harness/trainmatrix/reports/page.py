"""report.html: one page that needs no network and no other file."""

from html import escape
from pathlib import Path

from trainmatrix.record import Record
from trainmatrix.reports import markdown


def render(record: Record, folder: Path) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{escape(markdown.render(record))}</pre>"
