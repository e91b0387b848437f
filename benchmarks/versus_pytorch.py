"""Times encoding and the full fine-tuning step against transformers in PyTorch, side by side.

python benchmarks/versus_pytorch.py [--model siglip|clip|tiny|CHECKPOINT] [--batch N]

Both sides get the same weights, the same uint8 images and token ids already on the device, and the
same loss and clipped AdamW. `siglip` and `clip` are B/16 with random weights, so nothing is
downloaded. The last line is JSON; its ratios are our speed over that of PyTorch's faster mode.
"""

import argparse
import copy
import dataclasses
import gc
import json
import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from timing import in_turns

from comem_jax import load_config
from comem_jax.backbones import Compute, ModelShape, Tuning
from comem_jax.backbones.checkpoints import tiny
from comem_jax.backbones.checkpoints.loading import FAMILIES, model_shape
from comem_jax.backbones.checkpoints.weights import assign_weights
from comem_jax.backbones.flops import pair_flops, peak_tflops
from comem_jax.backbones.model import DualEncoder
from comem_jax.backbones.preprocess import ImageRules
from comem_jax.backbones.tuning import TrunkInputs
from comem_jax.devices.allocator import keep_freed_memory
from comem_jax.devices.mesh import data_mesh, placed, weight_layouts
from comem_jax.features import PairBatch
from comem_jax.methods import METHODS
from comem_jax.model import Model
from comem_jax.training.step import Batch, Trainer

CONFIG = load_config()
MATRICES, PRODUCTS = ("JAX's products", "PyTorch's products"), 8


class Workload(NamedTuple):
    """One model in both libraries, and one batch."""

    theirs: Any
    ours: DualEncoder
    shape: ModelShape
    rules: ImageRules
    pairs: TrunkInputs


class Contender(NamedTuple):
    """`run` starts one call. It returns the loss, or the image and text embeddings."""

    task: str
    name: str
    run: Callable[[], Any]


def configure_pytorch(on_gpu: bool) -> None:
    transformers.logging.set_verbosity_error()
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")  # as JAX does
    torch.backends.cudnn.benchmark = True


def load_workload(name: str, batch: int) -> Workload:
    torch.manual_seed(0)
    configs = {
        "siglip": transformers.SiglipConfig,
        "clip": lambda: transformers.CLIPConfig(vision_config={"patch_size": 16}),
        "tiny": lambda: tiny.config(tiny.letter_pair_tokenizer()),
    }
    options = {"attn_implementation": "sdpa", "dtype": torch.float32}
    if name in configs:
        theirs = transformers.AutoModel.from_config(configs[name](), **options)
    else:
        theirs = transformers.AutoModel.from_pretrained(name, use_safetensors=True, **options)
    family = FAMILIES[theirs.config.model_type]
    shape = model_shape(theirs.config, family, name)
    ours = nnx.eval_shape(lambda: family.build(shape, nnx.Rngs(0)))
    tensors = {key: value.numpy() for key, value in theirs.state_dict().items()}
    assign_weights(ours, tensors, family.prefixes, name)

    rng, side = np.random.default_rng(0), shape.image_size
    pixels = rng.integers(256, size=(batch, side, side, 3), dtype=np.uint8)
    tokens = rng.integers(shape.vocabulary - 1, size=(batch, shape.context), dtype=np.int32)
    tokens[:, -1] = min(shape.end_token or shape.vocabulary, shape.vocabulary - 1)
    pairs = TrunkInputs(pixels, tokens)
    return Workload(theirs, ours, shape, ImageRules.from_settings({}, family, side), pairs)


def our_contender(work: Workload, task: str, compute: Compute) -> Contender:
    tuning, pairs = Tuning(work.rules, compute), jax.device_put(work.pairs)
    trunks, frozen = tuning.split(work.ours, np.random.default_rng(0))
    params, mesh = {"trunks": trunks, "student": work.ours.heads}, data_mesh(jax.devices()[:1])

    @jax.jit
    def encode(params: dict[str, Any], pairs: TrunkInputs) -> tuple[jax.Array, jax.Array]:
        images, texts = tuning.features(params["trunks"], frozen, pairs)
        return params["student"].embed_images(images), params["student"].embed_texts(texts)

    if task == "encode":
        return Contender(task, "ours", lambda: encode(params, pairs))

    # The weights come from no checkpoint, so this stands in for the little that a trainer reads.
    encoder = SimpleNamespace(backbone=work, tunable=SimpleNamespace(tuning=tuning))
    trainer = Trainer(METHODS["finetune"](CONFIG, SimpleNamespace(encoder=encoder)), mesh)
    state = jax.tree.map(jnp.array, trainer.initial_state(params, Model(work.ours.heads)))
    state = placed(state, weight_layouts(state, mesh))
    ids, mask = jnp.arange(len(pairs.tokens)), jnp.ones(len(pairs.tokens), bool)
    batch = Batch(PairBatch(None, None, ids, mask, inputs=pairs), None, {}, jnp.float32(1))

    def train() -> jax.Array:
        nonlocal state
        state, metrics = trainer.step(state, frozen, batch, "retrieval")
        return metrics["loss/task"]

    return Contender(task, "ours", train)


def pytorch_contender(work: Workload, task: str, mode: str, device: str, half: bool) -> Contender:
    """`mode` is "eager", or one of `torch.compile`'s."""
    # Inference needs no master weights, and runs faster without autocast's float32 residuals.
    dtype = torch.bfloat16 if half and task == "encode" else torch.float32
    model = copy.deepcopy(work.theirs).to(device, dtype).train(task == "train")
    pixels = torch.as_tensor(work.pairs.images, device=device)
    tokens = torch.as_tensor(work.pairs.tokens, device=device).long()
    mean, std = (torch.tensor(x, device=device) for x in (work.rules.mean, work.rules.std))

    def embed(pixels: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = ((pixels / 255 - mean) / std).to(dtype).permute(0, 3, 1, 2)
        with torch.autocast(device, torch.bfloat16, enabled=half and task == "train"):
            outputs = model(input_ids=tokens, pixel_values=values)
        return outputs.image_embeds.float(), outputs.text_embeds.float()

    def info_nce(pixels: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        images, texts = embed(pixels, tokens)
        logits = CONFIG.train.logit_scale * images @ texts.T
        return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2

    forward = embed if task == "encode" else info_nce
    if mode != "eager":
        forward = torch.compile(forward, mode=mode)
    name = "PyTorch eager" if mode == "eager" else "PyTorch compiled"
    if task == "encode":
        return Contender(task, name, torch.no_grad()(lambda: forward(pixels, tokens)))

    rate, decay = CONFIG.train.learning_rate, CONFIG.train.weight_decay
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward(pixels, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CONFIG.train.clip_norm, foreach=True)
        optimizer.step()
        return loss.detach()

    return Contender(task, name, train)


def wait_for(result: Any) -> None:
    jax.block_until_ready(result)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def measure(contenders: list[Contender], rounds: int, calls: int) -> dict[str, dict[str, Any]]:
    """Each one's median time and first output. A round's `calls` queue up, as in training."""

    def one_round(contender: Contender) -> None:
        for _ in range(calls):
            result = contender.run()
        wait_for(result)

    outputs = [np.array(jax.tree.map(lambda x: x.tolist(), c.run())) for c in contenders]
    seconds, results = in_turns({c.name: partial(one_round, c) for c in contenders}, rounds), {}
    for (task, name, _), output in zip(contenders, outputs, strict=True):
        low, median, high = np.percentile(seconds[name], [0, 50, 100]) / calls
        results[name] = {"seconds": float(median), "output": output}
        span = f"({1e3 * low:.2f} to {1e3 * high:.2f})"
        print(f"{task:7}{name:19}{1e3 * median:9.2f} ms {span}", flush=True)
    return results


def matrix_contender(task: str, size: int, dtype: str) -> Contender:
    """`PRODUCTS` of square matrices of random values; zeros would run faster."""
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    product = jax.jit(jnp.matmul)
    return Contender(
        task, MATRICES[0], lambda: [product(left, right)[0, 0] for _ in range(PRODUCTS)]
    )


def pytorch_matrix_contender(task: str, size: int, dtype: str, device: str) -> Contender:
    """The same in PyTorch, whose products are the faster on some processors."""
    left, right = torch.randn(2, size, size, dtype=getattr(torch, dtype), device=device)
    return Contender(task, MATRICES[1], lambda: [(left @ right)[0, 0] for _ in range(PRODUCTS)])


def summarise(
    results: dict[str, dict[str, Any]], work: Workload, side: int, peak: float | None
) -> dict[str, Any]:
    """Prints a table of rates, and returns them with the ratios. `side` is the matrices'."""
    whole, executed = pair_flops(work.shape, work.theirs.config.model_type)
    summary: dict[str, Any] = {"peak_tflops": peak}
    print(f"\nGFLOP to encode a pair: {whole / 1e9:.1f}, of which we run {executed / 1e9:.1f}\n")
    print(f"{'':24}{'pairs/s':>10}{'TFLOP/s':>10}{'of matrix':>11}{'of peak':>9}")
    for task, passes in (("encode", 1), ("train", 3)):
        work_done = PRODUCTS * 2 * side**3 / 1e12
        bare = {name: work_done / results[task].pop(name)["seconds"] for name in MATRICES}
        matrix = max(bare.values())  # the ceiling is the better library's
        summary[f"{task}_matrix_tflops"] = round(matrix, 3)
        summary[f"{task}_bare_tflops"] = {name: round(rate, 3) for name, rate in bare.items()}
        speeds = {name: len(work.pairs.tokens) / r["seconds"] for name, r in results[task].items()}
        for name, speed in speeds.items():
            rate = speed * passes * (executed if name == "ours" else whole) / 1e12
            of_peak = f"{rate / peak:9.1%}" if peak else ""
            print(f"{task:7}{name:17}{speed:10.1f}{rate:10.4g}{rate / matrix:11.1%}{of_peak}")
            if name == "ours":
                summary[f"{task}_share_of_matrix"] = round(rate / matrix, 3)
                summary[f"{task}_share_of_peak"] = round(rate / peak, 3) if peak else None
        summary[f"{task}_pairs_per_second"] = {name: round(s, 2) for name, s in speeds.items()}
        summary[f"{task}_ratio"] = round(speeds.pop("ours") / max(speeds.values()), 3)
        # Of the embeddings, or of the first loss: it shows that both sides did the same work.
        ours, theirs = (results[task][name]["output"] for name in ("ours", "PyTorch eager"))
        summary[f"{task}_difference"] = float(f"{np.abs(ours - theirs).max():.2g}")
    return summary


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--model", default="siglip", help="siglip, clip, tiny, or a checkpoint")
    parser.add_argument("--batch", type=int, help="default: 256 on a GPU, 8 on a CPU")
    parser.add_argument("--rounds", type=int, default=5, help="timings to take the median of")
    parser.add_argument("--peak", type=float, help="the device's dense bfloat16 TFLOP/s")
    parser.add_argument("--unroll", action=switch, help="default: the platform's")
    parser.add_argument("--remat", action=switch, help="default: off")
    parser.add_argument("--compile-mode", default="default", help="torch.compile's, or none")
    return parser.parse_args()


def main() -> None:
    arguments, device = parse_arguments(), jax.devices()[0]
    on_gpu = device.platform == "gpu"
    if device.platform != "cpu" and not (on_gpu and torch.cuda.is_available()):
        raise SystemExit(f"PyTorch cannot use JAX's {device.device_kind}. Set JAX_PLATFORMS=cpu.")
    chosen = {
        key: value for key in ("unroll", "remat") if (value := vars(arguments)[key]) is not None
    }
    compute = dataclasses.replace(Compute.for_device(device), **chosen)
    batch, calls = arguments.batch or (256 if on_gpu else 8), 10 if on_gpu else 1
    print(f"{arguments.model}, batch {batch}, on {device.device_kind}; {compute}")
    print(", ".join(f"{lib.__name__} {lib.__version__}" for lib in (jax, torch, transformers)))
    configure_pytorch(on_gpu)
    keep_freed_memory()  # as our commands do; it holds for both libraries

    work = load_workload(arguments.model, batch)
    results: dict[str, dict[str, Any]] = {"encode": {}, "train": {}}
    modes = ["eager"] if arguments.compile_mode == "none" else ["eager", arguments.compile_mode]
    half, side = compute.dtype == "bfloat16", 8192 if on_gpu else 2048
    place = "cuda" if on_gpu else "cpu"
    rivals = partial(pytorch_contender, work, device=place, half=half)
    makers = [(task, partial(rivals, task, mode)) for task in results for mode in modes]
    makers += [
        (t, partial(pytorch_matrix_contender, t, side, compute.dtype, place)) for t in results
    ]
    for task in results:
        makers.append((task, partial(our_contender, work, task, compute)))
        makers.append((task, partial(matrix_contender, task, side, compute.dtype)))
    # A GPU holds one at a time, and PyTorch goes first, as it can hand the memory back.
    together = [(task, [make for its, make in makers if its == task]) for task in results]
    for task, group in [(task, [make]) for task, make in makers] if on_gpu else together:
        results[task] |= measure([make() for make in group], arguments.rounds, calls)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    summary = summarise(results, work, side, arguments.peak or peak_tflops(device.device_kind))
    setting = {"model": arguments.model, "batch": batch, "device": device.device_kind}
    setting["instructions"] = torch.backends.cpu.get_cpu_capability()
    print(json.dumps(setting | summary))


if __name__ == "__main__":
    main()
