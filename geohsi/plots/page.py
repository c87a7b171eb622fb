"""The parts of a self-contained HTML page. All text is escaped."""

from collections.abc import Iterable, Mapping
from html import escape
from importlib.metadata import version

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; }
h2 { font-size: 1.2rem; margin: 2.2rem 0 1rem; border-bottom: 1px solid #ddd; break-after: avoid; }
section { overflow-x: auto; break-inside: avoid; }
table { border: 0; border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { border: 0; border-bottom: 1px solid #eee; padding: .2rem .8rem; text-align: right; }
thead th { border-bottom: 1px solid #888; }
tbody th { font-weight: normal; text-align: left; vertical-align: top; }
.facts th { white-space: nowrap; }
.facts td { text-align: left; }
img { max-width: 100%; }
dl { display: flex; flex-wrap: wrap; gap: .8rem; margin: 0; }
dl div { flex: 1; min-width: 7rem; padding: .6rem 1rem; background: #f2f5f8; }
dd { margin: 0; font-size: 1.6rem; font-weight: 600; }
ul { margin: 0; padding: .6rem 1rem .6rem 2rem; background: #fff8e5;
  border-left: 4px solid #e0a800; }
small, footer { color: #555; }
footer { margin-top: 2.5rem; font-size: .85rem; }
"""


def render_section(title: str, body_html: str) -> str:
    """Return a heading followed by `body_html`."""
    return f"<h2>{escape(title)}</h2>\n{body_html}"


def render_cards(metrics: Mapping[str, str]) -> str:
    """Return a row of headline figures."""
    cards = [
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}</dd></div>"
        for name, value in metrics.items()
    ]
    return f"<dl>{''.join(cards)}</dl>"


def render_table(facts: Mapping[str, str]) -> str:
    """Return a two-column table of the `facts` that are not empty."""
    rows = [
        f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>"
        for name, value in facts.items()
        if value
    ]
    return f'<table class="facts">{"".join(rows)}</table>'


def render_list(lines: Iterable[str]) -> str:
    """Return a highlighted list."""
    items = [f"<li>{escape(line)}</li>" for line in lines]
    return f"<ul>{''.join(items)}</ul>"


def render_page(title: str, sections: Iterable[str], style: str = "") -> str:
    """Return a document of `sections`, which are HTML, with the further CSS rules `style`."""
    body = "\n".join(f"<section>\n{section}\n</section>" for section in sections)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}{style}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{body}
<footer>Made with geohsi {version("geohsi")}.</footer>
</body>
</html>
"""
