"""WiSE-FT (Wortsman et al., 2022)."""

from typing import Annotated, NamedTuple

from comem_jax.methods.base import StageEnd
from comem_jax.methods.rivals.shared.base import Rival, blend
from comem_jax.model import Params


class Settings(NamedTuple):
    share: Annotated[float, "at most 1"] = 0.5  # of each task's change, that is kept


class WiseFT(Rival):
    """Fine-tunes plainly, and then keeps only a share of the task's change to each weight."""

    settings = Settings()

    def consolidate(self, stage: StageEnd) -> Params:
        return blend(stage.start, stage.end, self.settings.share)
