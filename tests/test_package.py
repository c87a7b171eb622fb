import ast
import runpy
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from geohsi.datasets import simulate_delivery, simulate_houston

ROOT = Path(__file__).parent.parent
# A package imports only from the layers after its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "accessors"},
    {"datasets"},
    {"plots"},
    {"active_learning", "segmentation"},
    {"metrics"},
    {"models", "timeseries"},
    {"spectral"},
    {"postprocessing"},
    {"labels"},
    {"runtime"},
    {"io"},
    {"networks"},
    {"grid"},
    {"core"},
]


def list_relative_imports():
    """Return, for each module as a tuple of names, the modules that it imports anywhere."""
    paths = {
        path.relative_to(ROOT / "geohsi").with_suffix("").parts: path
        for path in (ROOT / "geohsi").rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
                for alias in node.names:
                    candidates = (*base, alias.name), (*base, alias.name, "__init__"), base
                    imports[module].add(
                        next((one for one in candidates if one in paths), (*base, "__init__"))
                    )
    return imports


def test_importing_geohsi_loads_no_heavy_library():
    code = "import sys, geohsi; print(*{'torch', 'sklearn', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_packages_import_only_from_lower_layers():
    depths = {name: index for index, names in enumerate(LAYERS) for name in names}
    for module, imported_modules in list_relative_imports().items():
        for imported in imported_modules:
            assert depths[imported[0]] >= depths[module[0]], (module, imported)
            assert module[0] != "networks" or imported[0] == "networks", (module, imported)


def test_modules_form_no_import_cycle():
    imports = list_relative_imports()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)  # or CycleError
    assert imports["timeseries", "smoothing"] == set()


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning")
@pytest.mark.parametrize(
    ("example", "simulate", "outputs"),
    [
        (
            "houston_fullscene",
            lambda f: simulate_houston(f, shape=(50, 90), n_bands=20),
            ["houston.tif", "houston.png"],
        ),
        (
            "planet_gapfill",
            lambda f: simulate_delivery(f, shape=(12, 20), n_days=30),
            ["gapfill.zarr", "gapfill.png"],
        ),
        ("indian_pines", None, ["indian_pines.tif", "indian_pines.png"]),
        ("own_network", None, ["own_network.tif"]),
    ],
)
def test_examples_run(example, simulate, outputs, tmp_path, monkeypatch):
    arguments = ["--output", str(tmp_path / "out"), "--epochs", "1"]
    if simulate:
        simulate(tmp_path / "in")
        arguments.append(str(tmp_path / "in"))
    monkeypatch.setattr(sys, "argv", [example, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert all((tmp_path / "out" / name).exists() for name in outputs)


@pytest.mark.filterwarnings("ignore:About .* is unlike every label")
def test_the_tree_species_example_runs(data, monkeypatch, capsys):
    monkeypatch.setattr("geohsi.networks.recipes.Schedule.count_steps", lambda *_: 60)
    monkeypatch.setattr(sys, "argv", ["tree_species", str(data / "idtrees")])
    runpy.run_path(str(ROOT / "examples" / "tree_species.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert "PIPA2" in printed.out
    assert not printed.err
