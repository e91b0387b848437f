"""Language models that learn each task's lines of text, and write more like them."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from comem_jax.backbones.checkpoints.library import quiet_transformers
from comem_jax.common.budgets import fair_share
from comem_jax.common.errors import UserError
from comem_jax.common.snapshots import Snapshot

logger = logging.getLogger(__name__)

_LONGEST = 64  # tokens in a line
_EPOCHS, _RATE, _BATCH = 15, 6.25e-5, 16


class ReplayModel(Protocol):
    def least_bytes(self) -> int:
        """The room that it cannot do without."""

    def learn(
        self, lines: Sequence[str], earlier: Sequence[Sequence[str]], rng: np.random.Generator
    ) -> None:
        """Learns the next task's lines. `earlier` has those that it wrote for each task before."""

    def write(self, task: int, count: int, rng: np.random.Generator) -> list[str]: ...

    def snapshot(self) -> Snapshot: ...

    def restore(self, snapshot: Snapshot) -> None: ...


class LineCounts:
    """How often each line occurs in each task. The rarest go if the budget is short.

    It writes what a language model would that had learned its lines perfectly.
    """

    def __init__(self, budget: int) -> None:
        self._budget, self._tasks = budget, list[list[bytes]]()  # each count as a line of JSON

    def least_bytes(self) -> int:
        return 0

    def learn(
        self, lines: Sequence[str], earlier: Sequence[Sequence[str]], rng: np.random.Generator
    ) -> None:
        counts = Counter(lines).most_common()
        self._tasks.append([f"{json.dumps(count)}\n".encode() for count in counts])
        share = fair_share([sum(map(len, own)) for own in self._tasks], self._budget)
        sizes = [np.cumsum([0, *map(len, own)])[1:] for own in self._tasks]
        self._tasks = [own[: (n <= share).sum()] for own, n in zip(self._tasks, sizes, strict=True)]
        if not self._tasks[-1]:
            logger.warning("No line fits in memory.budget_mb, so nothing is replayed.")

    def write(self, task: int, count: int, rng: np.random.Generator) -> list[str]:
        if not (counts := dict(map(json.loads, self._tasks[task]))):
            return []
        chances = np.array([*counts.values()]) / sum(counts.values())
        return rng.choice(np.array([*counts], object), count, p=chances).tolist()

    def snapshot(self) -> Snapshot:
        content = np.frombuffer(b"".join(b"".join(own) for own in self._tasks), np.uint8)
        return Snapshot({"counts": content}, {"sizes": list(map(len, self._tasks))})

    def restore(self, snapshot: Snapshot) -> None:
        lines = iter(snapshot.arrays["counts"].tobytes().splitlines(keepends=True))
        self._tasks = [[next(lines) for _ in range(size)] for size in snapshot.facts["sizes"]]


class FineTuned:
    """A causal model of transformers, tuned whole with PyTorch, and kept in 16 bits."""

    def __init__(self, name: str) -> None:
        self._name, self._weights = name, dict[str, np.ndarray]()

    def least_bytes(self) -> int:
        return 2 * sum(weights.numel() for weights in self._loaded[1].parameters())

    def learn(
        self, lines: Sequence[str], earlier: Sequence[Sequence[str]], rng: np.random.Generator
    ) -> None:
        import torch

        tokenizer, model = self._current()
        texts = [f"{task}: {line}" for task, own in enumerate([*earlier, lines]) for line in own]
        ids = [[*self._ids(text)[:_LONGEST], tokenizer.eos_token_id] for text in texts]
        optimizer = torch.optim.AdamW(model.parameters(), _RATE)
        for _ in range(_EPOCHS):
            for rows in np.array_split(rng.permutation(len(ids)), -(-len(ids) // _BATCH)):
                batch = [torch.tensor(ids[row]) for row in rows]
                labels = torch.nn.utils.rnn.pad_sequence(batch, True, padding_value=-100)
                model(
                    labels.clamp(min=0), attention_mask=labels >= 0, labels=labels
                ).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        self._weights = {name: w.detach().half().numpy() for name, w in model.named_parameters()}

    def write(self, task: int, count: int, rng: np.random.Generator) -> list[str]:
        import torch

        tokenizer, model = self._current()
        start, end = torch.tensor([self._ids(f"{task}:")] * count), tokenizer.eos_token_id
        with torch.random.fork_rng([]):
            torch.manual_seed(rng.integers(2**31))
            options = {"do_sample": True, "top_k": 20, "eos_token_id": end, "pad_token_id": end}
            ids = model.generate(
                start, attention_mask=start >= 0, max_new_tokens=_LONGEST, **options
            )
        lines = tokenizer.batch_decode(ids[:, start.shape[1] :], skip_special_tokens=True)
        return [line.strip() for line in lines]

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self._weights), {})

    def restore(self, snapshot: Snapshot) -> None:
        self._weights = dict(snapshot.arrays)
        if not self._weights:
            vars(self).pop("_loaded", None)

    def _ids(self, text: str) -> list[int]:
        return self._loaded[0](text, add_special_tokens=False)["input_ids"]

    def _current(self) -> tuple[Any, Any]:
        """The tokenizer, and the model with just the weights that a checkpoint would give it."""
        import torch

        weights = {name: torch.tensor(array) for name, array in self._weights.items()}
        self._loaded[1].load_state_dict(weights, strict=False)
        return self._loaded

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        if not find_spec("torch"):
            raise UserError("rivals.sgp.model needs PyTorch: pip install 'comem-jax[sgp]'")
        with quiet_transformers() as transformers:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(self._name)
                model = transformers.AutoModelForCausalLM.from_pretrained(self._name)
            except (OSError, ValueError) as error:
                raise UserError(
                    f"Cannot load rivals.sgp.model={self._name}. Give a causal language model's "
                    f"hub name or folder. {error}"
                ) from error
        return tokenizer, model.float().eval()
