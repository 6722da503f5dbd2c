"""Half a sweep of weighted least squares over the whole catalogue (Hu, Koren and Volinsky, 2008).

Each row's x minimises Σ_j c_j (p_j - x·y_j)² + λ‖x‖², where p_j = 1 and c_j is the confidence for
its neighbours, and p_j = 0 and c_j = 1 for all other j.
"""

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled, compiled_unordered


def improved(
    vectors: Array, starts: Array, neighbours: Array, confidence: Array,
    others: Array, gram: Array, l2: float, steps: int,
) -> Array:  # fmt: skip
    """A few steps of conjugate gradients from `vectors`.

    On the axes of the Gram matrix its term is diagonal, so a step costs only the row's neighbours.
    """
    spectrum, axes = np.linalg.eigh(gram)
    axes = axes.astype(np.float32)
    turned = vectors @ axes
    _descend(turned, starts, neighbours, confidence, others @ axes, (spectrum + l2).astype(np.float32), steps)
    return turned @ axes.T


@compiled
def _descend(
    vectors: Array, starts: Array, neighbours: Array, confidence: Array,
    others: Array, diagonal: Array, steps: int,
) -> None:  # fmt: skip
    scratch, inverse = np.empty((3, len(diagonal)), np.float32), np.float32(1) / diagonal
    for row in range(len(vectors)):
        if starts[row + 1] == starts[row]:
            vectors[row] = 0
        else:
            span = slice(starts[row], starts[row + 1])
            _descend_row(vectors[row], neighbours[span], confidence[span], others, diagonal, inverse, steps, scratch)


@compiled_unordered
def _descend_row(
    x: Array, neighbours: Array, confidence: Array, others: Array,
    diagonal: Array, inverse: Array, steps: int, scratch: Array,
) -> None:  # fmt: skip
    residual, direction, image = scratch[0], scratch[1], scratch[2]
    _apply(residual, x, neighbours, confidence, others, diagonal, np.float32(1))
    before = np.float32(1)
    for k in range(len(x)):
        direction[k] = 0
    for _ in range(steps):
        size = curvature = np.float32(0)
        for k in range(len(x)):
            size += residual[k] * residual[k] * inverse[k]
        if size < 1e-20:
            return
        for k in range(len(x)):
            direction[k] = residual[k] * inverse[k] + size / before * direction[k]
        _apply(image, direction, neighbours, confidence, others, diagonal, np.float32(0))
        for k in range(len(x)):
            curvature += direction[k] * image[k]
        for k in range(len(x)):
            x[k] -= size / curvature * direction[k]
            residual[k] -= size / curvature * image[k]
        before = size


@compiled_unordered
def _apply(
    out: Array, x: Array, neighbours: Array, confidence: Array, others: Array, diagonal: Array, target: np.float32
) -> None:
    """A x - target · b, for the row's normal equations A x = b."""
    for k in range(len(x)):
        out[k] = diagonal[k] * x[k]
    for place in range(len(neighbours)):
        other, product = others[neighbours[place]], np.float32(0)
        for k in range(len(x)):
            product += other[k] * x[k]
        pull = (confidence[place] - np.float32(1)) * product - confidence[place] * target
        for k in range(len(x)):
            out[k] += pull * other[k]
