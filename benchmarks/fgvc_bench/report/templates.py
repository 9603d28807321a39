"""HTML from a package's `page.html`, in which users' text stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_page(package: str, **values: object) -> bytes:
    loader = PackageLoader(package, ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return templates.get_template("page.html").render(values).encode()
