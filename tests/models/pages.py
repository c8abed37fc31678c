import re
from html.parser import HTMLParser
from typing import Any


class _Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.found, self.select, self.textarea = {}, None, None

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        name, kind = attrs.get("name"), attrs.get("type")
        if tag == "input" and name and kind != "submit":
            if kind != "checkbox":
                self.found[name] = attrs.get("value") or ""
            elif "checked" in attrs:
                self.found[name] = "on"
        elif tag == "select":
            self.select = name
            self.found[name] = [] if "multiple" in attrs else ""
        elif tag == "option" and "selected" in attrs:
            chosen = self.found[self.select]
            many = isinstance(chosen, list)
            self.found[self.select] = (
                [*chosen, attrs["value"]] if many else attrs["value"]
            )
        elif tag == "textarea":
            self.textarea = name

    def handle_data(self, data):
        if self.textarea:
            self.found[self.textarea] = re.sub(r"\r?\n", "\r\n", data[1:])
            self.textarea = None


def sent(html: object) -> dict[str, Any]:
    """Return what a browser would send for a page, its selects and text areas too."""
    reader = _Reader()
    reader.feed(str(html))
    return reader.found
