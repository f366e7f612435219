"""Renders the manual's Markdown pages as HTML with Qt, so that a browser shows them with their pictures."""

import html
import logging
import re
from pathlib import Path

import qt
import slicer

_MODULE_DIRECTORY = Path(__file__).resolve().parents[2]
_STYLE = "body{max-width:56em;margin:2em auto;font:16px/1.5 sans-serif}img{max-width:100%}td{padding:.2em .6em}"


def _findSourceDirectory() -> Path:
    """Return the directory of the Markdown pages, in an installed extension or else in a checkout."""
    installed = _MODULE_DIRECTORY / "LungFusionGuide"
    return installed if installed.exists() else _MODULE_DIRECTORY.parent / "docs"


def getPagePath(page: str | Path) -> Path:
    """Return the path of the HTML for `page`, a Markdown file's path within the manual."""
    return Path(slicer.app.cachePath, "LungFusionManual", page).with_suffix(".html")


def _renderPage(source: Path) -> str:
    editor = qt.QTextEdit()
    editor.markdown = source.read_text("utf-8")
    body = re.sub(r"(?s).*?<body.*?>(.*)</body>.*", r"\1", editor.html)
    body = re.sub(r'(href="[^":#]*)\.md\b', r"\1.html", body)
    body = re.sub(r'src="([^":]*)"', lambda match: f'src="{(source.parent / match[1]).resolve().as_uri()}"', body)
    head = f'<meta charset="utf-8"><title>{html.escape(source.stem)}</title><style>{_STYLE}</style>'
    return f"<!DOCTYPE html><html><head>{head}</head><body>{body}</body></html>"


def renderManual() -> None:
    """Write each page whose HTML is missing from Slicer's cache or is older than its source."""
    directory = _findSourceDirectory()
    try:
        for source in directory.rglob("*.md"):
            path = getPagePath(source.relative_to(directory))
            if not path.exists() or path.stat().st_mtime < source.stat().st_ctime:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(_renderPage(source), "utf-8")
    except Exception:  # the panel must open without its help
        logging.exception("LungFusion's manual cannot be written to %s", slicer.app.cachePath)
