"""The parts of a self-contained HTML page. Each function escapes the text that it is given."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any

from shapquad.results.display import html_text, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Should any markup ever slip through, the browser still runs no script and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 1160px; margin: 2.5rem auto; padding: 0 1.5rem; overflow-wrap: anywhere }
h1 { font-size: 1.9rem; line-height: 1.2 }
h2 { font-size: 1.3rem; margin: 2.5rem 0 .4rem; padding-top: 1rem; border-top: 1px solid #ddd;
  break-after: avoid }
p { max-width: 50rem; margin: .4rem 0; color: #444 }
.caveat { padding: .6rem 1rem; margin: 1rem 0; border-left: 4px solid #D55E00; background: #fdf2e9 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1.5rem; max-width: 56rem }
dt { color: #595959 }
dd { margin: 0 }
.pictures { display: grid; gap: 1.5rem 2rem; margin-top: 1.2rem; align-items: start;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, 460px), 1fr)) }
img { width: 100%; max-width: 720px; break-inside: avoid }
"""


def document(title: str, parts: Iterable[str]) -> str:
    """A whole page around parts that are HTML already."""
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


def section(heading: str, text: str, pictures: Iterable[Axes] = ()) -> str:
    """A heading, a paragraph and a grid of plots."""
    images = "\n".join(map(_image, pictures))
    return (
        f"<section><h2>{html_text(heading)}</h2><p>{html_text(text)}</p>\n"
        f'<div class="pictures">{images}</div></section>'
    )


def facts(items: Iterable[tuple[str, object]]) -> str:
    """A list of terms and what they are."""
    pairs = (f"<dt>{html_text(term)}</dt><dd>{html_text(fact)}</dd>" for term, fact in items)
    return f"<dl>{''.join(pairs)}</dl>"


def caveat(text: str) -> str:
    """A paragraph that cannot be overlooked."""
    return f'<p class="caveat">{html_text(text)}</p>'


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
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{source}">'
