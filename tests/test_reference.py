"""The API page and the reference describe exactly the public calls."""

import re

from tests import reference


def test_the_reference_is_current():
    assert reference.PATH.read_text(encoding="utf-8") == reference.format_reference()


def test_every_public_parameter_is_documented():
    undocumented = {
        name: parameters
        for name, call in reference.list_public_calls().items()
        if (parameters := reference.list_undocumented_parameters(*call))
    }
    assert undocumented == {}


def test_the_api_page_lists_exactly_the_public_calls_with_existing_keywords():
    calls = reference.list_public_calls()
    text = reference.PATH.with_name("api.md").read_text(encoding="utf-8")
    listed = re.findall(r"`([\w.]+)\(([^`]*)\)`", text)
    assert {name for name, _ in listed} == set(calls)
    for name, arguments in listed:
        parameter_names = {parameter.name for parameter in calls[name][1]}
        assert set(re.findall(r"(\w+)=", arguments)) <= parameter_names, name
