"""How much arithmetic the trunks take, and how much a device can do."""

from comem_jax.backbones.layers import ModelShape, TowerShape

# Dense bfloat16 TFLOP/s from the makers' data sheets, by a part of the device's name.
_PEAKS = {
    "H100 80GB HBM3": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def peak_tflops(device_kind: str) -> float | None:
    return next((peak for name, peak in _PEAKS.items() if name in device_kind), None)


def pair_flops(shape: ModelShape, model_type: str, blocks: int | None = None) -> tuple[int, int]:
    """Counts the matrix-product FLOPs to encode a pair: the whole model's, and those we run.

    We skip what the pooled features do not depend on, and take no credit for it in our share of
    peak. A causal attention counts half. The heads, under 0.1% of B/16, are left out. With
    `blocks`, only that many at the top of each trunk count.
    """

    def block(tower: TowerShape, length: int, causal: bool) -> int:
        weights = 4 * tower.width**2 + 2 * tower.width * tower.mlp_width
        return length * (2 * weights + (2 if causal else 4) * length * tower.width)

    def depth(tower: TowerShape) -> int:
        return min(blocks or tower.depth, tower.depth)

    is_clip = model_type == "clip"
    image = block(shape.image, shape.patches + is_clip, causal=False)
    text = block(shape.text, shape.context, causal=is_clip)
    patches = 0 if blocks else 2 * shape.patches * 3 * shape.patch_size**2 * shape.image.width
    pool = 0 if is_clip else 4 * shape.patches * shape.image.width**2
    whole = patches + depth(shape.image) * image + pool + depth(shape.text) * text
    return whole, whole - text - (image if is_clip else pool)
