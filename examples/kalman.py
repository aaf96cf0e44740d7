"""Track many targets at once with Kalman filters, whose updates share one batched inverse.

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


def update(state: Array, covariance: Array, seen: Array, noise: Array) -> Array:
    """Corrects each state and covariance in place. Returns which targets could be updated."""
    inverse, _, rcond = ol.inverse_ex(covariance[:, :3, :3] + noise)
    usable: Array = rcond > 1e-12  # It is 0 for a singular matrix, and NaN for one with a NaN.
    gain = covariance[:, :, :3] @ np.where(usable[:, None, None], inverse, 0)
    state += (gain @ (seen - state[:, :3])[..., None])[..., 0]
    covariance -= gain @ covariance[:, :3]
    return usable


def main() -> None:
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((TARGETS, 6))
    state = np.zeros_like(truth)
    covariance = np.tile(np.eye(6), (TARGETS, 1, 1))
    noise = np.tile(np.eye(3), (TARGETS, 1, 1))
    covariance[7] = noise[7] = 0

    for _ in range(STEPS):
        truth, state = truth @ MOTION.T, state @ MOTION.T
        covariance = MOTION @ covariance @ MOTION.T
        seen = truth[:, :3] + rng.standard_normal((TARGETS, 3))
        usable = update(state, covariance, seen, noise)

    raw, filtered = (np.std((each - truth[:, :3])[usable]) for each in (seen, state[:, :3]))
    print(f"position error: {raw:.2f} as seen, {filtered:.2f} filtered")
    print(f"targets skipped: {np.flatnonzero(~usable).tolist()}")


if __name__ == "__main__":
    main()
