"""The model file: one safetensors file of weights, arrays and JSON settings, without pickle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from safetensors import safe_open
from torch import nn

from ..core.atomic import PathLike, check_suffix, stage_output

FORMAT_VERSION = 4
NETWORK_PREFIX = "network."

_FIRST_VERSION_WITH_CHECKSUM = 2


@dataclass(frozen=True)
class ModelRecord:
    """The contents of a model file.

    Attributes
    ----------
    kind
        ``"scene"`` or ``"series"``.
    settings, arrays
        The JSON settings and the named arrays.
    version
        The model format that the keys follow.
    """

    kind: str
    settings: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]
    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read a file and verify its checksum."""
        with safe_open(Path(path).expanduser(), framework="numpy") as file:
            require("geohsi" in (file.metadata() or {}), "it is not a geohsi model.")
            header = json.loads(file.metadata()["geohsi"])
            require(
                header["format"] <= FORMAT_VERSION,
                f"it has model format {header['format']}, and this geohsi reads up to "
                f"{FORMAT_VERSION}. Upgrade geohsi.",
            )
            record = cls(header["kind"], header["settings"], file.get_tensors(), header["format"])
        if record.version >= _FIRST_VERSION_WITH_CHECKSUM or "checksum" in header:
            is_intact = header["checksum"] == _compute_checksum(record.settings, record.arrays)
            require(is_intact, "it is damaged; its contents do not match their checksum.")
        return record

    def write(self, path: PathLike, *, overwrite: bool) -> None:
        """Write the file atomically."""
        check_suffix(path, "safetensors")
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        header = {
            "format": self.version,
            "kind": self.kind,
            "settings": self.settings,
            "checksum": _compute_checksum(self.settings, arrays),
        }
        with stage_output(path, overwrite=overwrite) as temporary_path:
            content = safetensors.numpy.save(arrays, {"geohsi": json.dumps(header)})
            temporary_path.write_bytes(content)

    def build_module[Module: nn.Module](
        self, constructor: Callable[[], Module], prefix: str = NETWORK_PREFIX
    ) -> Module:
        """Construct a module with the stored weights, without allocating sizes that are false."""
        with torch.device("meta"):
            module = constructor()
        return self.load_weights(module, prefix, assign=True).float()

    def load_weights[Module: nn.Module](
        self, module: Module, prefix: str = NETWORK_PREFIX, *, assign: bool = False
    ) -> Module:
        """Load the arrays whose names start with `prefix` into `module`, and set eval mode."""
        weights = {
            name.removeprefix(prefix): torch.tensor(array)
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }
        module.load_state_dict(weights, assign=assign)
        is_finite = all(weight.isfinite().all() for weight in module.parameters())
        require(is_finite, "some of its weights are not finite.")
        return module.eval()


def require(condition: object, *message: object) -> None:
    """Reject the contents of a model file. The caller that opened it adds the file's name."""
    if not condition:
        raise ValueError(*message)


def export_weights(module: nn.Module, prefix: str = NETWORK_PREFIX) -> dict[str, np.ndarray]:
    """Return a module's state under the names that `ModelRecord.load_weights` reads."""
    return {prefix + name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}


def _compute_checksum(settings: object, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
