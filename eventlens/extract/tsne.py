"""t-SNE (van der Maaten and Hinton, 2008) in its exact form, for the few points of the paper's Fig. 7."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def tsne(vectors: NDArray[Any], perplexity: float = 15, steps: int = 400) -> NDArray[np.float64]:
    """[N, D] -> [N, 2], with near points kept near."""
    n, x = len(vectors), vectors.astype(np.float64)
    distance = (x * x).sum(1) + (x * x).sum(1)[:, None] - 2 * x @ x.T + np.diag(np.full(n, np.inf))
    distance = np.minimum(distance - distance.min(1, keepdims=True), 1e30)
    low, high = np.full((n, 1), -30.0), np.full((n, 1), 30.0)
    for _ in range(40):  # bisect each point's precision until it has `perplexity` neighbours
        p = np.exp(-distance * np.exp((low + high) / 2))
        p /= p.sum(1, keepdims=True)
        wide = -(p * np.log(p + 1e-300)).sum(1, keepdims=True) > np.log(max(1, min(perplexity, (n - 1) / 3)))
        low, high = np.where(wide, (low + high) / 2, low), np.where(wide, high, (low + high) / 2)
    p = (p + p.T) / (2 * n)
    y, velocity = np.random.default_rng(0).normal(0, 1e-2, (n, 2)), np.zeros((n, 2))
    for step in range(steps):
        apart = y[:, None] - y
        near = (1 - np.eye(n)) / (1 + (apart**2).sum(-1))  # Student's t with one degree of freedom
        pull = (4 if step < steps // 4 else 1) * p - near / near.sum()
        velocity = 0.8 * velocity - n / 2 * ((pull * near)[..., None] * apart).sum(1)
        y += velocity
    return y
