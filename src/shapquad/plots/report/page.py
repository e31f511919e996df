"""The report's HTML. Every function here escapes the text that it is given."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple, NewType

from shapquad.results.display import html_text, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Html = NewType("Html", str)

# Should any markup ever slip through, the browser still runs no script and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 1160px; margin: 2.5rem auto; padding: 0 1.5rem; overflow-wrap: anywhere }
h1 { font-size: 1.9rem; line-height: 1.2 }
h2 { font-size: 1.3rem; margin: 2.5rem 0 .4rem; padding-top: 1rem; border-top: 1px solid #ddd }
h3 { font-size: 1.05rem; margin: 1.6rem 0 0 }
p, li { max-width: 50rem; margin: .4rem 0 }
ul { padding-left: 1.2rem }
dl { display: grid; grid-template-columns: fit-content(14rem) 1fr; gap: .3rem 1.5rem;
  max-width: 56rem }
dt, th { color: #595959; overflow-wrap: break-word }
dd { margin: 0 }
.caveat { padding: .6rem 1rem; margin: 1rem 0; border-left: 4px solid #D55E00; background: #fdf2e9 }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-size: .92rem; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #e4e4e4; text-align: left;
  vertical-align: top; overflow-wrap: break-word; max-width: 30rem }
th { font-weight: 600; vertical-align: bottom }
.number { text-align: right }
td.number, code { white-space: nowrap }
code { font-size: .85em }
.pictures { display: grid; gap: 1.5rem 2rem; margin-top: 1rem; align-items: start;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, 460px), 1fr)) }
img { width: 100%; max-width: 640px }
@media screen and (max-width: 600px) {
  body { margin: 1.2rem auto; padding: 0 .8rem }
  h1 { font-size: 1.5rem }
  dl { display: block }
  dd { margin-bottom: .6rem }
  table { font-size: .85rem }
  code { white-space: normal; word-break: break-all }
  th, td { padding-right: .7rem }
  .pictures { margin-inline: -.8rem }
}
@page { margin: 16mm }
@media print {
  html { font-size: 10pt }
  body { font-size: 1rem; margin: 0; padding: 0 }
  h2 { margin-top: 1.6rem }
  h2, h3 { break-after: avoid }
  section, .lead, article, img, tr, dl { break-inside: avoid }
  .lead:not(:last-child) { break-after: avoid }
  .table { overflow: visible }
  .pictures { display: block; margin: 0 }
  img { display: block; width: 122mm; max-height: 200mm; margin: 2mm auto }
}
"""


class Fingerprinted(NamedTuple):
    """A table's cell with a name, and under it any fingerprint."""

    name: str
    fingerprint: str | None


def document(title: str, parts: Iterable[Html]) -> str:
    """A whole page."""
    body = "\n".join(parts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(printable(title))}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{html_text(title)}</h1>
{body}
</body>
</html>
"""


def section(heading: str, paragraphs: Iterable[str], *parts: Html) -> Html:
    """A heading and its paragraphs, which stay on one printed page with what follows them."""
    lead = "".join(paragraph(text) for text in paragraphs if text)
    return Html(
        f'<section><div class="lead"><h2>{html_text(heading)}</h2>{lead}</div>\n'
        f"{''.join(parts)}</section>"
    )


def subsection(heading: object, *parts: Html) -> Html:
    """A heading and its parts, which stay on one printed page."""
    return Html(f"<article><h3>{html_text(heading)}</h3>{''.join(parts)}</article>")


def paragraph(text: str) -> Html:
    return Html(f"<p>{html_text(text)}</p>")


def caveat(text: str) -> Html:
    """A paragraph that cannot be overlooked."""
    return Html(f'<p class="caveat">{html_text(text)}</p>')


def bullets(texts: Iterable[str]) -> Html:
    return Html(f"<ul>{''.join(f'<li>{html_text(text)}</li>' for text in texts)}</ul>")


def terms(facts: Mapping[str, object]) -> Html:
    """A list of terms and what they are."""
    pairs = (f"<dt>{html_text(term)}</dt><dd>{html_text(own)}</dd>" for term, own in facts.items())
    return Html(f"<dl>{''.join(pairs)}</dl>")


def table(lines: Sequence[Mapping[str, object]], numeric: Iterable[str] = ()) -> Html:
    """Each line maps the headings to its cells. The `numeric` columns are aligned to the right."""
    looks = dict.fromkeys(numeric, ' class="number"')

    def row(tag: str, cells: Mapping[str, object]) -> str:
        own = (f"<{tag}{looks.get(at, '')}>{_cell(cell)}</{tag}>" for at, cell in cells.items())
        return f"<tr>{''.join(own)}</tr>"

    header = row("th", {heading: heading for heading in lines[0]})
    body = "".join(row("td", line) for line in lines)
    return Html(f'<div class="table"><table><thead>{header}</thead>{body}</table></div>')


def _cell(content: object) -> str:
    if not isinstance(content, Fingerprinted):
        return html_text(content)
    code = f"<br><code>{html_text(content.fingerprint)}</code>" if content.fingerprint else ""
    return html_text(content.name) + code


def pictures(plots: Iterable[Axes]) -> Html:
    """A grid of plots."""
    images = "".join(map(_image, plots))
    return Html(images and f'<div class="pictures">{images}</div>')


def _image(ax: Axes) -> str:
    from matplotlib import rc_context

    # Text stays text, so the browser's fonts supply the letters that Matplotlib's font lacks.
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "shapquad", "svg.image_inline": True}
    picture = io.BytesIO()
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        ax.figure.figure.savefig(picture, format="svg", dpi=150, metadata={"Date": None})
    source = base64.b64encode(picture.getvalue()).decode()
    description = escape(ax.get_title("left").replace("\n", " "))
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{source}">\n'
