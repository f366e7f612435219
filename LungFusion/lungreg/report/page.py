"""The HTML page of every report. All text is escaped here."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Self

from PIL import Image

from lungreg import __version__
from lungreg.core.quality import Quality
from lungreg.core.table import Table

from .charts import Chart, ColourBar, format_css_colour

RESEARCH_NOTICE = "Research software. Not a medical device, and not for clinical decisions."

# "&" stands for the report's own element, so that the style does not affect a notebook that shows it.
_STYLE = """
&{font:14px/1.4 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:960px}
&{margin:20px auto;padding:0 16px}& h1{font-size:22px;margin:0 0 8px}& h2{font-size:16px;margin:18px 0 6px}
& .verdict{padding:8px 12px;border-left:6px solid;margin:8px 0}
& .good{background:#e6f4ea;border-color:#1e7e34}& .check{background:#fff4d6;border-color:#b8860b}
& .failed{background:#fde7e7;border-color:#c62828}& table{border-collapse:collapse}
& td,& th{padding:3px 10px;border-bottom:1px solid #dde2e8;text-align:left}
& td.number{text-align:right;font-variant-numeric:tabular-nums}
& .row{display:flex;gap:6px;margin:6px 0;align-items:flex-start}& figure{margin:0;min-width:0}
& img,& svg{width:100%;display:block}& svg.bar{width:21em;min-width:0}
& figcaption,& .note,& footer{color:#556070;font-size:12px}
& footer{margin-top:18px}@page{margin:12mm}
& .fields{display:flex;gap:14px;margin:4px 0}& .fields>div{flex:1;display:flex;gap:6px;align-items:flex-end}
& .fields .empty{flex:1;height:2.4em;border-bottom:1px solid #1c2430}& table+table{margin-top:8px}
& .box{display:inline-block;width:.9em;height:.9em;border:1px solid;margin:0 .3em -.15em .9em}
& .row,& tr,& .fields{break-inside:avoid}& h2{break-after:avoid}& h1.screen{margin-top:40px}
@media print{&{font-size:11px;margin:0;print-color-adjust:exact}
& .screen,& .screen~:not(footer){display:none}}
"""
_COMPACT = """
&{font-size:12px;max-width:760px}& td,& th{padding:2px 5px}& h2{margin:8px 0 2px}& p{margin:4px 0}
& img{max-height:200px;object-fit:contain;background:#000}& footer{margin-top:6px}
& td:first-child,& .fields~table td{white-space:nowrap}
@media print{&{font-size:9px}& img{max-height:43mm}& h1{font-size:16px}& h2{font-size:12px}
& .fields~.row img{max-height:32mm}& figcaption,& .note,& footer{font-size:9px}}
"""


class Page:
    """An HTML report, made of parts that can be stored as JSON and replaced by key.

    Parameters
    ----------
    title
        The page's title and first heading.
    quality
        Is shown below the title.
    compact
        Use a style that fits one sheet of paper.

    Attributes
    ----------
    parts
        HTML fragments by key, in the page's order. The `add_` methods append to the last one.
    """

    def __init__(self, title: str = "", quality: Quality | None = None, *, compact: bool = False) -> None:
        self._title, self._compact = title, compact
        self.parts = {"title": f"<h1>{escape(title)}</h1>", "body": ""}
        if quality is not None:
            self._append(f'<p class="verdict {quality.verdict}">{escape(str(quality))}</p>')

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The inverse of `to_json`."""
        record = json.loads(text)
        page = cls(record["title"], compact=record["compact"])
        page.parts = dict(record["parts"])
        return page

    def to_json(self) -> str:
        """Serialize the title, the style option and the parts."""
        return json.dumps({"title": self._title, "compact": self._compact, "parts": list(self.parts.items())})

    def start_part(self, key: str, html: str = "") -> None:
        """Append a part with a new `key`. An empty part reserves a position for `replace_part`."""
        if key in self.parts:
            raise KeyError(f"The page already has a part with the key {key!r}.")
        self.parts[key] = html

    def replace_part(self, key: str, html: str) -> None:
        """Replace an existing part with `html`, which is a part of another page and so is escaped already."""
        if key not in self.parts:
            raise KeyError(f"The page has no part with the key {key!r}.")
        self.parts[key] = html

    def _append(self, html: str) -> None:
        self.parts[next(reversed(self.parts))] += html

    def _append_row(self, cells: Sequence[str], columns: int = 0) -> None:
        padding = '<figure style="flex:1"></figure>' * (columns - len(cells))
        self._append(f'<div class="row">{"".join(cells)}{padding}</div>')

    def add_heading(self, text: str) -> None:
        """Add a section heading."""
        self._append(f"<h2>{escape(text)}</h2>")

    def add_note(self, text: str) -> None:
        """Add a paragraph in small type."""
        self._append(f'<p class="note">{escape(text)}</p>')

    def add_fields(self, values: Mapping[str, str]) -> None:
        """Add texts by label on one line. An empty text gives a blank to fill in by hand."""
        parts = [
            f"<div><strong>{escape(label)}:</strong> "
            + (f"<span>{escape(text)}</span>" if text else '<span class="empty"></span>')
            + "</div>"
            for label, text in values.items()
        ]
        self._append(f'<div class="fields">{"".join(parts)}</div>')

    def add_checkboxes(self, label: str, choices: Sequence[str]) -> None:
        """Add empty boxes to tick on paper."""
        parts = "".join(f'<span class="box"></span>{escape(choice)}' for choice in choices)
        self._append(f"<p><strong>{escape(label)}:</strong>{parts}</p>")

    def end_printed_part(self, title: str) -> None:
        """Add the heading `title`. It and what follows are shown on screen but not printed."""
        self._append(f'<h1 class="screen">{escape(title)}</h1>')

    def add_legend(self, colours: Mapping[str, Sequence[float]]) -> None:
        """Add names with their colours, given as red, green and blue from 0 to 1."""
        entries = [
            f'<span style="color:{format_css_colour(colour)}">\u25a0</span> {escape(name)}'
            for name, colour in colours.items()
        ]
        self._append(f'<p class="note">{" &nbsp; ".join(entries)}</p>')

    def add_table(self, table: Table) -> None:
        """Add a table, with its numbers aligned to the right."""
        lines = ["".join(f"<th>{escape(name)}</th>" for name in table.columns)]
        for row, texts in zip(table.rows, table.format_rows(), strict=True):
            kinds = ["text" if isinstance(cell, str) else "number" for cell in row]
            cells = zip(kinds, map(escape, texts), strict=True)
            lines.append("".join(f'<td class="{kind}">{text}</td>' for kind, text in cells))
        self._append("<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>")

    def add_images(self, images: Sequence[tuple[str, Image.Image]], columns: int = 0) -> None:
        """Add a row of (caption, image) at one height, padded to `columns` square cells."""
        figures = []
        for caption, image in images:
            png = io.BytesIO()
            image.save(png, "PNG", compress_level=2)
            figures.append(
                f'<figure style="flex:{image.width / image.height:.3f}">'
                f'<img alt="{escape(caption)}" '
                f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
                f"<figcaption>{escape(caption)}</figcaption></figure>"
            )
        self._append_row(figures, columns)

    def add_colour_bars(self, *bars: ColourBar) -> None:
        """Add a row of colour bars, for the images above it."""
        self._append_row([bar.to_svg() for bar in bars])

    def add_charts(self, charts: Sequence[Chart], columns: int = 0) -> None:
        """Add a row of charts, padded to `columns` cells."""
        self._append_row([f'<figure style="flex:1">{chart.to_svg()}</figure>' for chart in charts], columns)

    def html(self) -> str:
        """Render the self-contained document."""
        css_class = "lungfusion" + "-compact" * self._compact
        style = (_STYLE + _COMPACT * self._compact).replace("&", f".{css_class}")
        return (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(self._title)}</title>'
            f'<style>{style}</style><body><div class="{css_class}">{"".join(self.parts.values())}'
            f"<footer>LungFusion {__version__}. {RESEARCH_NOTICE}</footer></div></body></html>"
        )
