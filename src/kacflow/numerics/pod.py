"""The leading modes of a set of snapshots: proper orthogonal decomposition."""

import numpy as np


def pod_modes(snapshots: np.ndarray, max_modes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal modes (rank, size), and the root mean square coefficient of each.

    The snapshots (N, ...) are not centred. The modes come from the smaller of their two Gram
    matrices, which for few snapshots is the method of snapshots. There is always at least one mode,
    so that a family which never varies needs no special case.
    """
    rows = np.asarray(snapshots, dtype=float).reshape(len(snapshots), -1)
    wide = rows.shape[1] > len(rows)
    energies, vectors = np.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    energies, vectors = energies[::-1][:max_modes], vectors[:, ::-1][:, :max_modes]
    kept = energies > max(1e-13 * energies[0], 1e-20)
    if not kept.any():
        return np.eye(1, rows.shape[1]), np.ones(1)
    modes = vectors[:, kept].T
    if wide:
        modes = np.linalg.qr((modes @ rows).T)[0].T
    return modes, np.sqrt(energies[kept] / len(rows))


def truncation_errors(snapshots: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """Return (rank,): the snapshots' root mean square distance from the first 1, 2, ... modes."""
    rows = np.asarray(snapshots, dtype=float).reshape(len(snapshots), -1)
    coefficients = rows @ modes.T
    outside = np.mean(np.sum((rows - coefficients @ modes) ** 2, axis=1))
    later = np.cumsum(np.mean(coefficients**2, axis=0)[:0:-1])[::-1]
    return np.sqrt(outside + np.append(later, 0))
