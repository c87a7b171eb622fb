"""Generate docs/reference.md from the public signatures and docstrings.

Run ``python -m tests.reference`` after changing either. A test checks that the page is current.
"""

import inspect
import re
from pathlib import Path

import geohsi
from geohsi.accessors import SceneAccessor, SeriesAccessor
from geohsi.models.model import Model

PATH = Path(__file__).parent.parent / "docs/reference.md"
INTRODUCTION = """# Reference

Every public call and its arguments, generated from the docstrings. [API](api.md) groups the calls
by task. `source` is `scene.hsi` or `cube.sits`.
"""


def list_public_calls():
    """Return each function and the parameters that a user passes, by the name that they type."""
    calls = {}
    modules = {"": geohsi, "datasets.": geohsi.datasets}
    for prefix, module in modules.items():
        for name in sorted(module.__all__):
            if inspect.isfunction(function := getattr(module, name)):
                calls[prefix + name] = function, get_parameters(function)
    register_network = geohsi.networks.register_network
    calls["networks.register_network"] = register_network, get_parameters(register_network)
    scene_names, series_names = (
        {name for name in dir(accessor) if not name.startswith("_")}
        for accessor in (SceneAccessor, SeriesAccessor)
    )
    for prefix, owner, names in (
        ("source", SceneAccessor, scene_names & series_names),
        ("scene.hsi", SceneAccessor, scene_names - series_names),
        ("cube.sits", SeriesAccessor, series_names - scene_names),
        ("model", Model, {"features", "save", "summary"}),
    ):
        for name in sorted(names):
            function = getattr(owner, name)
            calls[f"{prefix}.{name}"] = function, get_parameters(function)[1:]
    return calls


def get_parameters(function):
    return list(inspect.signature(function).parameters.values())


def parse_docstring(function):
    """Return the description, and for each section its entries as a mapping from head to text."""
    description, *parts = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(function) + "\n", flags=re.M)
    sections = {}
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        entries = re.findall(r"^(\S.*)\n((?:(?: +.*)?\n)*)", body, re.M)
        sections[title] = {head.split(" : ")[0]: " ".join(text.split()) for head, text in entries}
    return description.strip(), sections


def list_undocumented_parameters(function, parameters):
    """Return the names that have no entry and are not mentioned in the description either."""
    description, sections = parse_docstring(function)
    names = {
        name.strip(" *") for head in sections.get("Parameters", {}) for name in head.split(",")
    }
    names |= set(re.findall(r"`(\w+)`", description))
    return [parameter.name for parameter in parameters if parameter.name not in names]


def format_call(name, function, parameters):
    description, sections = parse_docstring(function)
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    lines = [f"## {name}", "", f"`{name}{inspect.Signature(untyped)}`", "", description]
    if entries := sections.get("Parameters"):
        lines += ["", "| Argument | Meaning |", "|---|---|"]
        lines += [f"| `{head}` | {text.replace('|', r'\|')} |" for head, text in entries.items()]
    for head, text in sections.get("Returns", {}).items():
        lines += ["", f"Returns `{head}`. {text}".strip()]
    return "\n".join(lines).replace("``", "`") + "\n"


def format_reference():
    calls = [format_call(name, *call) for name, call in list_public_calls().items()]
    return "\n".join([INTRODUCTION, *calls])


if __name__ == "__main__":
    PATH.write_text(format_reference(), encoding="utf-8")
