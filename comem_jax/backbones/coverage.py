"""How much of a set of captions a model's tokenizer can take in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from comem_jax.backbones.checkpoints.library import quiet_transformers

_TOLERATED = 0.2


class Coverage(NamedTuple):
    """The shares of the captions that a tokenizer cannot take in whole."""

    truncated: float  # longer than the backbone's context
    unreadable: float  # largely of unknown tokens, or spelled out in bytes

    @property
    def warning(self) -> str:
        """What to tell the user, or "" if little is lost."""
        if self.unreadable > _TOLERATED:
            return (
                f"The backbone's tokenizer cannot read {self.unreadable:.0%} of the captions, so "
                "little can be learned from them. Use a multilingual backbone, or translate them."
            )
        if self.truncated > _TOLERATED:
            return f"{self.truncated:.0%} of the captions are too long, and lose their ends."
        return ""


def text_coverage(tokenizer: Any, context: int, texts: Sequence[str]) -> Coverage:
    if not texts:
        return Coverage(0, 0)
    with quiet_transformers():
        lowered = [text.lower() for text in texts]
        encoded = tokenizer(lowered, add_special_tokens=False, split_special_tokens=True)
    room = context - tokenizer.num_special_tokens_to_add()
    truncated = unreadable = 0
    for text, ids in zip(texts, encoded["input_ids"], strict=True):
        truncated += len(ids) > room
        unreadable += 5 * ids.count(tokenizer.unk_token_id) > len(ids) or len(ids) > len(text) + 1
    return Coverage(truncated / len(texts), unreadable / len(texts))
