"""Self-contained pages without scripts, from Jinja templates. All text but `Html` is escaped."""

from collections.abc import Iterable, Sequence
from typing import Any

import jinja2
from markupsafe import Markup as Html

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("haiku_models"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_ELEMENT = _TEMPLATES.from_string(
    "<{{ name }}{{ attributes | xmlattr }}>"
    "{% if name != 'img' %}{{ content }}</{{ name }}>{% endif %}"
)


def render(template: str, **values: Any) -> Html:
    """Fills in one of the files in templates/."""
    return Html(_TEMPLATES.get_template(template).render(values))


def joined(parts: Iterable[object]) -> Html:
    """One part after another."""
    return Html().join(parts)  # type: ignore[arg-type]  # It escapes any object.


def tag(name: str, *content: object, **attributes: str) -> Html:
    """An element. `kind` stands for its class."""
    named = {"class" if key == "kind" else key: value for key, value in attributes.items()}
    return Html(_ELEMENT.render(name=name, attributes=named, content=joined(content)))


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


def legend(colours: Iterable[str], labels: Iterable[object]) -> Html:
    """A `key` for each label. Any further colours are left out."""
    return joined(map(key, colours, labels))


def grid(figures: Sequence[Html], kind: str = "charts") -> Html:
    """Figures side by side, or nothing if there are none."""
    return tag("div", *figures, kind=kind) if figures else Html()


def document(title: str, *content: object) -> str:
    """A whole page, under its title."""
    return page(title, [tag("h1", title), *content])


def page(title: str, content: Iterable[object], styles: Sequence[str] = ()) -> str:
    """A whole page, with some further style sheets from templates/."""
    sheets = ["page.css", *styles]
    return str(
        render("page.html", title=title, body=joined(content), policy=_POLICY, styles=sheets)
    )
