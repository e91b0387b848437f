"""WiSE-FT (Wortsman et al., 2022)."""

from comem_jax.methods.base import Params, Trained
from comem_jax.methods.rivals.shared.base import Rival, blend


class WiseFT(Rival):
    """Fine-tunes plainly, and then keeps only a share of the task's change to each weight."""

    def consolidate(self, trained: Trained) -> Params:
        return blend(trained.start, trained.end, self.settings.share)
