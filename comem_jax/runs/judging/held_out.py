"""The held-out sets that a run scores: found again by their hashes, and encoded once."""

import io
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from comem_jax.common.files import write_files
from comem_jax.data.examples import Example, Task
from comem_jax.data.images import BadImage
from comem_jax.data.keys import text_key
from comem_jax.data.screening import Screener
from comem_jax.data.spooled import fingerprint, stored_target, target_in
from comem_jax.data.streams import sources
from comem_jax.devices import hosts
from comem_jax.features import Encoder, Feature, FeatureSet
from comem_jax.model import Predictor
from comem_jax.tasks import KINDS

logger = logging.getLogger(__name__)

FOLDER = "held_out"  # in a workdir, under `evaluate.keep_held_out`


class Split(NamedTuple):
    """Some held-out examples, known by their hash."""

    name: str
    source: Mapping[str, Any]  # where to look for them again
    fingerprint: str
    kind: str


class HeldOut:
    """Holds the splits' features for as long as the process lives.

    Attributes:
        folder: has the features that were kept of splits whose files may be gone.
    """

    def __init__(self, encoder: Encoder, screener: Screener, folder: epath.Path | None) -> None:
        self._encoder, self._screener, self.folder = encoder, screener, folder
        self._features: dict[str, FeatureSet | None] = {}  # None once they are known to be gone
        self._examples: dict[str, Sequence[Example]] = {}  # only if the trunks train
        self._tuned: dict[str, FeatureSet | None] = {}  # by the trunks that were used last
        self._trunks: Any = None
        self._reopened: tuple[Mapping[str, Any], dict[str, Sequence[Example]], str] = ({}, {}, "")

    def hold(self, split: Split, examples: Sequence[Example]) -> None:
        """Encodes a split now, so that a bad file shows before any training."""
        if self._features.get(split.fingerprint) is None:
            encoded = _encoded(examples, self._encoder, split) if examples else None
            self._features[split.fingerprint] = encoded
        if self._encoder.tunable:
            self._examples[split.fingerprint] = examples  # the files may have moved

    def has(self, split: Split) -> bool:
        """Whether the split is at hand, or can be read again, or was kept."""
        if split.fingerprint not in self._features:
            self.hold(split, self._read_again(split.source)[0].get(split.fingerprint, ()))
            if self._features[split.fingerprint] is None:
                self._features[split.fingerprint] = self._kept(split.fingerprint)
        return self._features[split.fingerprint] is not None

    def features(self, split: Split, predictor: Predictor) -> FeatureSet | None:
        """The features by the predictor's trunks. Tuned ones need the files, unchanged."""
        key, trunks = split.fingerprint, predictor.model.trunks
        if not self.has(split) or trunks is None:
            return self._features[key]
        if trunks is not self._trunks:
            self._tuned, self._trunks = {}, trunks
        if key not in self._tuned:
            self._tuned[key] = None
            with suppress(BadImage):
                self._tuned[key] = _encoded(self._examples[key], predictor.encoder, split)
        return self._tuned[key]

    def size(self, split: Split) -> int:
        """How many of its images are at hand."""
        features = self._features[split.fingerprint] if self.has(split) else None
        return features.image_count if features else 0

    def val_at(self, source: Mapping[str, Any]) -> str:
        """The `own_val` of a task that is read again, or "" if it has gone."""
        return self._read_again(source)[1]

    def keep(self, splits: Iterable[Split]) -> None:
        """Saves the features that are at hand and not yet saved."""
        for split in splits:
            if self.has(split) and (features := self._features[split.fingerprint]):
                self._save(f"{split.fingerprint}.npz", features)

    def _read_again(self, source: Mapping[str, Any]) -> tuple[dict[str, Sequence[Example]], str]:
        """A task's held-out splits by fingerprint, and its val split's. The last task is kept."""
        if source is not self._reopened[0]:
            task = sources.reopen(source, screener=self._screener)
            splits = [task.val, task.test, task.unseen] if task else []
            found = {fingerprint(split): split for split in splits if split}
            self._reopened = source, found, own_val(task) if task else ""
        return self._reopened[1:]

    @hosts.from_lead
    def _save(self, name: str, features: FeatureSet) -> None:
        if not self.folder or (self.folder / name).exists():
            return
        # Retrieval only asks which captions are the same, so their words stay out of the workdir.
        has_targets = any(target is not None for target in features.targets)
        texts = [text if has_targets else text_key(text.lower()).hex() for text in features.texts]
        facts = {"texts": texts, "targets": list(map(stored_target, features.targets))}
        arrays: dict[str, Any] = {str(each): features.read(each) for each in features.columns}
        arrays |= {"pair_images": features.pair_images, "pair_texts": features.pair_texts}
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        np.savez(content := io.BytesIO(), **arrays)
        write_files(self.folder, {name: content.getvalue()})

    @hosts.from_lead
    def _kept(self, key: str) -> FeatureSet | None:
        if not self.folder or not (path := self.folder / f"{key}.npz").exists():
            return None
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
                facts = json.loads(file["facts"].tobytes())
                columns = {feature: file[feature] for feature in Feature if feature in file}
                rows = file["pair_images"], file["pair_texts"]
        except Exception:  # damage shows in zipfile, zlib or NumPy, each in its own way
            logger.warning("%s is damaged, and cannot be scored. Restore it, or delete it.", path)
            return None
        return FeatureSet(columns, *rows, facts["texts"], list(map(target_in, facts["targets"])))


def own_val(task: Task) -> str:
    """The fingerprint of a task's val split; or "" if it has none, apart from its test split."""
    return fingerprint(task.val) if task.val and task.val is not task.test else ""


def _encoded(examples: Sequence[Example], encoder: Encoder, split: Split) -> FeatureSet:
    with encoder.cache.on_behalf_of(split.fingerprint):
        return KINDS[split.kind].encode(examples, encoder)
