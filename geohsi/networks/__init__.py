"""The networks, as plain torch modules, and the dense evaluator. Needs only torch."""

from .blend import Blend
from .cnn3d import CNN3D
from .dense.evaluator import DenseEvaluator
from .discriminant import Discriminant
from .evaluation import build_evaluator, describe_evaluation
from .hybridsn import HybridSN
from .listnet import LiSTNet
from .onednn import freeze_linear_layers
from .recipes import Recipe, Schedule
from .registry import NetworkSpec, register_network
from .sitsbert import SITSBERT
from .ssrn import SSRN
from .window_adapter import WindowAdapter

__all__ = [
    "CNN3D",
    "SITSBERT",
    "SSRN",
    "Blend",
    "DenseEvaluator",
    "Discriminant",
    "HybridSN",
    "LiSTNet",
    "NetworkSpec",
    "Recipe",
    "Schedule",
    "WindowAdapter",
    "build_evaluator",
    "describe_evaluation",
    "freeze_linear_layers",
    "register_network",
]
