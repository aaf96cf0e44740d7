"""Track many targets at once with Kalman filters, whose updates share one batched solve.

One sensor is broken, and reports a singular covariance. Its target skips the update, and the others
carry on.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import oarlock as ol

Array: TypeAlias = NDArray[Any]

TARGETS = 20_000
STEPS = 10
# A state is a position and a velocity in three dimensions. Sensors see the position.
MOTION = np.eye(6) + np.eye(6, k=3)


def update(state: Array, covariance: Array, seen: Array, noise: Array) -> tuple[Array, Array]:
    """Corrects each state and covariance in place.

    Returns which targets could be updated, and the log-likelihood of what each one saw.
    """
    spread = covariance[:, :3, :3] + noise
    surprise = (seen - state[:, :3])[..., None]
    solved, info = ol.solve_ex(spread, np.concatenate([surprise, covariance[:, :3]], axis=-1))
    usable: Array = info == 0
    solved[~usable] = 0
    correction = covariance[:, :, :3] @ solved
    state += correction[..., 0]
    covariance -= correction[..., 1:]
    distance = (surprise * solved[..., :1]).sum((1, 2))
    return usable, -(distance + ol.slogdet(2 * np.pi * spread).logabsdet) / 2


def main() -> None:
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((TARGETS, 6))
    state = np.zeros_like(truth)
    covariance = np.tile(np.eye(6), (TARGETS, 1, 1))
    noise = np.tile(np.eye(3), (TARGETS, 1, 1))
    noise_factor = ol.cholesky(noise)
    covariance[7] = noise[7] = 0

    for _ in range(STEPS):
        truth, state = truth @ MOTION.T, state @ MOTION.T
        covariance = MOTION @ covariance @ MOTION.T
        seen = truth[:, :3] + (noise_factor @ rng.standard_normal((TARGETS, 3, 1)))[..., 0]
        usable, likelihood = update(state, covariance, seen, noise)

    raw, filtered = (np.std((each - truth[:, :3])[usable]) for each in (seen, state[:, :3]))
    print(f"position error: {raw:.2f} as seen, {filtered:.2f} filtered")
    print(f"mean log-likelihood: {likelihood[usable].mean():.2f}")
    print(f"targets skipped: {np.flatnonzero(~usable).tolist()}")


if __name__ == "__main__":
    main()
