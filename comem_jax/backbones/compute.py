"""How the trunks run on a device. The weights stay in float32 whatever is chosen here."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax
from jax.sharding import NamedSharding, PartitionSpec

from comem_jax.common.errors import UserError


@dataclass(frozen=True)
class Compute:
    """How the trunks run. The defaults are the float32 path that every other is tested against."""

    # Of activations and products. Norms' statistics, softmaxes, gradients and features are float32.
    dtype: Literal["float32", "bfloat16"] = "float32"
    fused_attention: bool = False  # cuDNN's kernel, which needs bfloat16 and Ampere or later
    unroll: bool = False  # compile each block on its own, which takes longer than a scan
    remat: bool = False  # keep only each block's input, and run it again in the backward pass
    batch_layout: NamedSharding | None = None  # how a batch's rows are spread over the devices

    def __post_init__(self) -> None:
        if self.dtype not in ("float32", "bfloat16"):
            raise UserError(f"The trunks cannot run in {self.dtype!r}. Use float32 or bfloat16.")
        if self.fused_attention and self.dtype == "float32":
            raise UserError("Fused attention has no float32 kernel. Use bfloat16, or turn it off.")

    @property
    def devices(self) -> int:
        return self.batch_layout.num_devices if self.batch_layout else 1

    def by_rows(self, x: jax.Array) -> jax.Array:
        """Holds `x` [B, ...] to the batch's layout over the devices.

        Else the layout of sharded weights spreads to the activations: every device then gathers
        the whole batch, and cuDNN is asked to split heads that the devices do not divide.
        """
        return jax.lax.with_sharding_constraint(x, self.batch_layout) if self.batch_layout else x

    def gathered(self, weights: Any) -> Any:
        """Copies `weights` whole to each device, for a layer that would else gather the batch."""
        if not self.batch_layout:
            return weights
        everywhere = NamedSharding(self.batch_layout.mesh, PartitionSpec())
        return jax.lax.with_sharding_constraint(weights, everywhere)

    @classmethod
    def for_device(cls, device: Any = None) -> Self:
        """Returns the default for `device`, or else for this process's first."""
        device = device or jax.local_devices()[0]
        if device.platform == "tpu":
            return cls("bfloat16")
        if _is_ampere_or_later(device):
            return cls("bfloat16", fused_attention=True, unroll=True)
        return cls()

    @classmethod
    def as_asked(cls, float32: bool, bfloat16: bool) -> Self:
        """The device's default, unless `trunk.float32` or `trunk.bfloat16` says otherwise."""
        if float32 and bfloat16:
            raise UserError("Set only one of trunk.float32 and trunk.bfloat16.")
        default = cls() if float32 else cls.for_device()
        return replace(default, dtype="bfloat16") if bfloat16 else default


def _is_ampere_or_later(device: Any) -> bool:
    # NVIDIA's capabilities read "9.0", and AMD's "gfx942". Before 8.0 there is no bfloat16.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdigit() and int(major) >= 8


PLAIN = Compute()
