"""Between the noise of Gaussian releases and their epsilon, by Google's dp-accounting."""

from collections.abc import Sequence
from typing import Any

from comem_jax.common.errors import UserError


def noise_for(epsilon: float, delta: float) -> float:
    """The least noise, over the sensitivity, at which one release has that guarantee."""
    return float(_accountant().get_sigma_gaussian(epsilon, delta))


def epsilon_of(noises: Sequence[float], delta: float) -> float:
    """The guarantee for an image that is in releases with each of those `noises`.

    Gaussian releases compose exactly into one, even if each is chosen after seeing the others.
    """
    if not noises:
        return 0.0
    together = sum(noise**-2 for noise in noises) ** -0.5
    return round(float(_accountant().get_epsilon_gaussian(together, delta)), 6)


def _accountant() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise UserError(
            "privacy.epsilon needs dp-accounting. Install it with: pip install 'comem-jax[privacy]'"
        ) from error
    return dp_accounting
