"""State in the form that a checkpoint stores."""

from typing import Any, NamedTuple, Self

import numpy as np


class Snapshot(NamedTuple):
    """A checkpoint's content in RAM: named arrays, and facts that JSON can hold."""

    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]

    @classmethod
    def of(cls, **parts: "Snapshot") -> Self:
        """Joins several snapshots into one, each under its name. `part` takes one out again."""
        return cls(
            {f"{name}.{key}": a for name, part in parts.items() for key, a in part.arrays.items()},
            {name: part.facts for name, part in parts.items()},
        )

    def with_part(self, name: str, part: "Snapshot") -> Self:
        extra = self.of(**{name: part})
        return self._replace(arrays=self.arrays | extra.arrays, facts=self.facts | extra.facts)

    def part(self, name: str) -> "Snapshot":
        prefix = f"{name}."
        arrays = {k.removeprefix(prefix): a for k, a in self.arrays.items() if k.startswith(prefix)}
        return Snapshot(arrays, self.facts[name])
