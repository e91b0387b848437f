"""Reads Hugging Face weight files into our modules. Nothing is unpickled."""

import json
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization, traverse_util
from safetensors import SafetensorError, safe_open

from comem_jax.backbones.model import DualEncoder
from comem_jax.types import UserError

_TORCH_LEAF = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_KERNEL_TO_TORCH = {2: (1, 0), 4: (3, 2, 0, 1)}  # a linear map, a convolution


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor of the checkpoint in `folder`, in PyTorch's names and layout."""
    index, flax_file = folder / "model.safetensors.index.json", folder / "flax_model.msgpack"
    try:
        if (folder / "model.safetensors").exists():
            return _read_safetensors([folder / "model.safetensors"])
        if index.exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return _read_safetensors([folder / shard for shard in sorted(shards)])
        if flax_file.exists():
            return _read_flax(flax_file)
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(
            f"The weights in {folder} are damaged ({error}). Fetch them again."
        ) from error
    raise UserError(
        f"{folder} has no model.safetensors or flax_model.msgpack. A pytorch_model.bin is a pickle "
        "and is never opened: load it with transformers and call save_pretrained to convert it."
    )


def _read_safetensors(paths: list[Path]) -> dict[str, np.ndarray]:
    tensors = {}
    for path in paths:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            tensors.update({name: file.get_tensor(name) for name in names})
    return tensors


def _read_flax(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    tree = serialization.msgpack_restore(path.read_bytes())
    for keys, value in traverse_util.flatten_dict(tree).items():
        is_kernel = keys[-1] == "kernel"
        tensors[_torch_name(keys)] = (
            value.transpose(_KERNEL_TO_TORCH[value.ndim]) if is_kernel else value
        )
    return tensors


def _torch_name(keys: tuple[str, ...]) -> str:
    return ".".join([*keys[:-1], _TORCH_LEAF.get(keys[-1], keys[-1])])


def assign_weights(
    model: DualEncoder, tensors: Mapping[str, np.ndarray], prefixes: Mapping[str, str], source: str
) -> None:
    """Fills every parameter of `model`, which may be abstract, from `tensors`."""

    def fetch(name: str, shape: tuple[int, ...], is_kernel: bool) -> np.ndarray:
        if name not in tensors:
            raise UserError(f"{source} lacks the tensor {name}. Both towers and heads are needed.")
        value = tensors[name]
        if is_kernel and value.ndim in _KERNEL_TO_TORCH:
            value = value.transpose(np.argsort(_KERNEL_TO_TORCH[value.ndim]))
        if value.shape != shape:
            raise UserError(
                f"{source}: {name} has shape {value.shape} where config.json implies {shape}. "
                "The config and the weights are from different models."
            )
        return value

    for keys, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        name, shape, is_kernel = _torch_name(keys), parameter.shape, keys[-1] == "kernel"
        ours = next(prefix for prefix in prefixes if name.startswith(prefix))
        name = prefixes[ours] + name.removeprefix(ours)
        if "layers" in keys:
            names = [name.replace(".layers.", f".layers.{i}.") for i in range(shape[0])]
            value = np.stack([fetch(name, shape[1:], is_kernel) for name in names])
        else:
            value = fetch(name, shape, is_kernel)
        parameter.set_value(jnp.asarray(value, jnp.float32))
