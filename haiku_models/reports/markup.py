"""The pieces of a page that loads and runs nothing. Whatever is not `Html` is escaped."""

import html
from collections.abc import Iterable, Sequence

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 68rem;
  margin: 2rem auto; padding: 0 1.2rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 } h2 { font-size: 1.15rem; margin: 2.2rem 0 .7rem;
  padding-top: 1rem; border-top: 1px solid #dde2e8 } h3 { font-size: 1rem; margin: 1rem 0 .4rem }
.aside { color: #5d6775; margin: .3rem 0 .7rem } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .28rem 1.1rem .28rem 0; text-align: left; vertical-align: top;
  border-bottom: 1px solid #e8ecf0 } th { font-weight: 600 }
.numbers :is(td, th):not(:first-child) { text-align: right; white-space: nowrap }
.ranking :is(td, th):is(:nth-child(2), :last-child):not(:first-child) { text-align: left;
  white-space: normal }
.settings td:last-child { overflow-wrap: anywhere }
.matrix td { padding: 0; border: 1px solid #fff } .matrix td:first-child { padding-right: .6rem }
.matrix :is(span, th) { display: block; padding: .25rem .45rem; min-width: 1.4rem }
.matrix th { display: table-cell; vertical-align: bottom; font-weight: 400; border: 0 }
.tiles { display: flex; flex-wrap: wrap; gap: .8rem; margin: 1.3rem 0 }
.tiles div { background: #f3f5f8; border-radius: 8px; padding: .7rem 1.2rem; color: #5d6775 }
.tiles b { display: block; font-size: 1.55rem; font-weight: 600; color: #1c2430 }
.tiles div:first-child { background: #e5eefa } .tiles div:first-child b { color: #1a5fb4 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1.2rem }
.large { grid-template-columns: repeat(auto-fit, minmax(26rem, 33rem)) }
figure { margin: 0 } figcaption b { display: block; font-weight: 600 }
figcaption { font-size: .9rem } svg { width: 100%; height: auto }
.key { white-space: nowrap; margin-right: .8rem; display: inline-block }
.key i { display: inline-block; width: .7rem; height: .7rem; border-radius: 2px;
  margin-right: .3rem }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); gap: 1rem }
.gallery img { width: 96px; image-rendering: pixelated; border-radius: 4px }
.strips { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr));
  gap: .6rem 2rem } .strips div { display: flex; gap: .2rem }
.strips img { flex: 0 1 4rem; min-width: 0; image-rendering: pixelated; border-radius: 4px }
.strips img:first-child { margin-right: .7rem }
pre { background: #f3f5f8; border-radius: 8px; padding: .8rem 1rem; white-space: pre-wrap;
  font: 13px/1.5 ui-monospace, monospace } summary { cursor: pointer; margin: .8rem 0 }
@media (max-width: 30rem) { .charts { grid-template-columns: 1fr } }
"""


class Html(str):
    """Text that is markup already."""


def joined(parts: Iterable[object]) -> Html:
    """One part after another."""
    return Html("".join(p if isinstance(p, Html) else html.escape(str(p)) for p in parts))


def tag(name: str, *content: object, **attributes: str) -> Html:
    """An element. `kind` stands for its class."""
    named = {"class" if key == "kind" else key: value for key, value in attributes.items()}
    opening = name + "".join(f' {key}="{html.escape(value)}"' for key, value in named.items())
    return Html(f"<{opening}>" if name == "img" else f"<{opening}>{joined(content)}</{name}>")


def aside(*content: object) -> Html:
    """A paragraph that explains."""
    return tag("p", *content, kind="aside")


def section(title: str, *content: object) -> Html:
    """A heading with its content, or nothing if there is none."""
    return joined([tag("h2", title), *content] if any(content) else [])


def folded(title: str, *content: object) -> Html:
    """Content that a click shows, or nothing if there is none."""
    return tag("details", tag("summary", title), *content) if any(content) else Html()


def table(rows: Sequence[Sequence[object]], kind: str = "") -> Html:
    """The first row is the header."""
    cells = ([tag("td" if index else "th", c) for c in row] for index, row in enumerate(rows))
    return tag("div", tag("table", *(tag("tr", *row) for row in cells), kind=kind), kind="wide")


def key(colour: str, label: object) -> Html:
    """An entry of a legend."""
    return tag("span", tag("i", style=f"background: {colour}"), label, kind="key")


def grid(figures: Sequence[Html], kind: str = "charts") -> Html:
    """Figures side by side, or nothing if there are none."""
    return tag("div", *figures, kind=kind) if figures else Html()


def document(title: str, *content: object) -> str:
    """The whole page."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"{tag('body', tag('h1', title), *content)}</html>\n"
    )
