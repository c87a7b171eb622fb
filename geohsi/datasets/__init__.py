"""Example data: Indian Pines, the user's copy of Houston 2013, and simulations."""

from .houston import open_houston
from .indian_pines import open_indian_pines
from .simulation import simulate_delivery, simulate_houston

__all__ = ["open_houston", "open_indian_pines", "simulate_delivery", "simulate_houston"]
