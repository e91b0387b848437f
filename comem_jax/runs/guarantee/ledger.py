"""The record of every release that a run has made, which only ever grows."""

from collections.abc import Sequence
from typing import Any

from comem_jax.common.errors import UserError
from comem_jax.runs.guarantee.accounting import epsilon_of

FILE = "privacy.json"

Entry = dict[str, Any]  # a release's task, classes, epsilon, noise and backbone


def with_entry(ledger: dict[str, Any], entry: Entry, delta: float) -> dict[str, Any]:
    """The ledger with one more release, and with what all of them add up to.

    Nothing of an image is kept, so the run cannot know whether one comes again. `epsilon` takes it
    that an image is in every release that has its class, and `epsilon_if_in_all` that it is in all.
    """
    releases = [*ledger.get("releases", ()), entry]
    by_class: dict[str, tuple[float, ...]] = {}
    for release in releases:
        for name in release["classes"]:
            by_class[name] = (*by_class.get(name, ()), release["noise"])
    return {
        "epsilon": max(epsilon_of(noises, delta) for noises in set(by_class.values())),
        "epsilon_if_in_all": epsilon_of([release["noise"] for release in releases], delta),
        "delta": delta,
        "releases": releases,
    }


def check_terms(ledger: dict[str, Any], epsilon: float, delta: float, backbone: str) -> None:
    """Refuses to go on in other terms. A first task that was rejected has saved no settings."""
    for last in ledger.get("releases", ())[-1:]:
        if (last["epsilon"], ledger["delta"], last["backbone"]) != (epsilon, delta, backbone):
            raise UserError(
                f"This workdir has a release with privacy.epsilon={last['epsilon']:g} and "
                f"privacy.delta={ledger['delta']:g}. Go on with those and the same backbone, or "
                "use a new workdir."
            )


def longest(ledgers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A checkpoint and the file each have the ledger, so losing either forgives nothing."""
    return max(ledgers, key=lambda ledger: len(ledger.get("releases", ())))
