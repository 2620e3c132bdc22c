"""HTML and SVG as an element tree, in which text can never be taken for markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """An element. An underscore in the name of an attribute stands for a hyphen, or at the end for nothing."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def grid(rows: Iterable[Iterable[str]], titles: tuple[str, ...] = (), kind: str = "") -> Element:
    head = [tag("tr", *(tag("th", title) for title in titles))] if titles else []
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", *head, *body, class_=kind)


def figure(picture: Element, *caption: Element | str) -> Element:
    return tag("figure", picture, tag("figcaption", *caption))
