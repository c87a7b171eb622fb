"""Non-negative least squares (NNLS) for many right-hand sides at once.

With few unknowns, every choice of the non-zero ones is solved in advance, and block principal
pivoting (Kim and Park 2011, SIAM J. Sci. Comput. 33) looks up all right-hand sides together.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_TABLE_UNKNOWNS = 12  # the table then takes 5 MB

_MAX_PIVOT_STEPS = 16
_MAX_CONDITION_NUMBER = 1e5  # the normal equations square it
_MAX_ITERATIONS_PER_UNKNOWN = 30  # SciPy's default of 3 is too few for similar spectra


@dataclass(frozen=True, eq=False)
class NnlsSolver:
    """Minimises ``|matrix @ x - target|`` subject to ``x >= 0``.

    Attributes
    ----------
    matrix
        float64 ``(equation, unknown)``.
    table
        ``(2**unknown, unknown, unknown)``, or None if SciPy solves each target. The bits of an
        index mark the unknowns that are free to be non-zero. Its entry maps a target to the values
        of those, and to the gradients of the others. If none is negative, that is the solution.
    """

    matrix: np.ndarray
    table: np.ndarray | None

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        """Return the solver for a `matrix` that has no more rows than columns."""
        equation_count, unknown_count = matrix.shape
        if unknown_count > min(MAX_TABLE_UNKNOWNS, equation_count):
            return cls(matrix, None)
        if np.linalg.cond(matrix) > _MAX_CONDITION_NUMBER:
            return cls(matrix, None)
        # With gradients g = gram @ x - matrix.T @ target, either x or g is 0 for each unknown.
        is_free = np.arange(2**unknown_count)[:, None] >> np.arange(unknown_count) & 1
        systems = np.where(is_free[:, None, :], matrix.T @ matrix, -np.eye(unknown_count))
        return cls(matrix, np.linalg.solve(systems, matrix.T[None]))

    def solve(self, targets: np.ndarray) -> np.ndarray:
        """Return ``(unknown, n)`` for float64 `targets` ``(equation, n)``. NaN gives NaN."""
        if self.table is None:
            return self._solve_separately(targets)
        solutions = self.table[-1] @ targets
        bits = 2 ** np.arange(len(solutions), dtype=np.float32)
        violations = _pack_bits(solutions < 0, bits)
        pending = np.flatnonzero(violations)
        free_sets = (len(self.table) - 1) ^ violations[pending]
        for _ in range(_MAX_PIVOT_STEPS):
            if len(pending) == 0:
                return solutions
            entries = self.table.take(free_sets, axis=0)
            values = np.einsum("nij,nj->in", entries, targets.T[pending])
            is_free = free_sets >> np.arange(len(bits))[:, None] & 1
            solutions[:, pending] = values * is_free
            violations = _pack_bits(values < 0, bits)
            unsolved = np.flatnonzero(violations)
            pending, free_sets = pending[unsolved], (free_sets ^ violations)[unsolved]
        # Exchanging all violating unknowns at once can cycle.
        solutions[:, pending] = self._solve_separately(targets[:, pending])
        return solutions

    def _solve_separately(self, targets: np.ndarray) -> np.ndarray:
        from scipy.optimize import nnls

        unknown_count = self.matrix.shape[1]
        max_iterations = _MAX_ITERATIONS_PER_UNKNOWN * unknown_count
        solutions = np.full((unknown_count, targets.shape[1]), np.nan)
        for index in np.flatnonzero(np.isfinite(targets).all(axis=0)):
            solutions[:, index] = nnls(self.matrix, targets[:, index], maxiter=max_iterations)[0]
        return solutions


def _pack_bits(flags: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Return each column of `flags` as an integer. BLAS multiplies only floats."""
    return (bits @ flags.astype(np.float32)).astype(np.intp)
