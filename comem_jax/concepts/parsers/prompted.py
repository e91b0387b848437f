"""The paper's prompted extraction: a language model answers questions, from a closed list."""

import hashlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from comem_jax.backbones.checkpoints.library import quiet_transformers
from comem_jax.common.errors import UserError
from comem_jax.common.records import ArrayStore, Parse, Triplet
from comem_jax.concepts.parsers.rules import Parser
from comem_jax.concepts.parsers.vocabulary import Vocabulary
from comem_jax.devices.progress import progress_bar

_MAX_CHARACTERS = 1000  # of a caption; a trunk reads far fewer
_MAX_CONCEPTS = 8  # of each kind in a caption


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...]


Answerer = Callable[[Sequence[Question]], list[int]]


class PromptedParser:
    """Has a language model make triplets of the words that `spotter` finds in a caption.

    It is asked which entity each attribute describes, and for each entity after the first, which
    earlier one stands in which of the caption's relations to it.
    """

    def __init__(self, spotter: Parser, vocabulary: Vocabulary, answer: Answerer) -> None:
        self.spotter, self.vocabulary, self.answer = spotter, vocabulary, answer

    def parse(self, captions: Sequence[str]) -> list[Parse]:
        spotted = self.spotter.parse(captions)
        asked = [self._questions(*pair) for pair in zip(captions, spotted, strict=True)]
        open_questions = (q for group in asked for q, _ in group if len(q.choices) > 1)
        questions = list(dict.fromkeys(open_questions))
        answers = dict(zip(questions, self.answer(questions), strict=True))
        return [
            Parse(parse.concepts, tuple(meanings[answers.get(q, 0)] for q, meanings in group))
            for parse, group in zip(spotted, asked, strict=True)
        ]

    def _questions(self, caption: str, parse: Parse) -> list[tuple[Question, list[Triplet]]]:
        """Lists the questions to ask, each with the triplet that each choice stands for."""
        caption = caption[:_MAX_CHARACTERS]
        entities = [c for c in parse.concepts if c.kind == "entity"][:_MAX_CONCEPTS]
        attributes = [c for c in parse.concepts if c.kind == "attribute"][:_MAX_CONCEPTS]
        questions = []
        for attribute in attributes if entities else ():
            usual = next((t.relation for t in parse.triplets if t.head == attribute), "state")
            relation = self.vocabulary.attribute_relation(attribute.name, usual)
            text = f"{caption}\n\nAnswer from the text above. What is {attribute.name}?"
            choices = tuple(entity.name for entity in entities)
            meanings = [Triplet(attribute, relation, entity) for entity in entities]
            questions.append((Question(text, choices), meanings))
        relations = dict.fromkeys(t.relation for t in parse.triplets if t.head.kind == "entity")
        for position, tail in enumerate(entities[1:] if relations else (), start=1):
            request = f"Write a short sentence about the {tail.name}, from the text above."
            meanings = [Triplet(h, r, tail) for h, r in product(entities[:position], relations)]
            choices = tuple(f"The {h.name} is {r} the {t.name}." for h, r, t in meanings)
            questions.append((Question(f"{caption}\n\n{request}", choices), meanings))
        return questions


def require_pytorch() -> None:
    if not importlib.util.find_spec("torch"):
        raise UserError(
            "concepts.parser=prompted runs its model in PyTorch. "
            "Install that with: pip install 'comem-jax[prompted]'"
        )


class LanguageModel:
    """An `Answerer` on a Hugging Face model, which is loaded only if an answer is not cached."""

    def __init__(self, name: str, cache: ArrayStore) -> None:
        self.name, self.cache = name, cache

    def __call__(self, questions: Sequence[Question]) -> list[int]:
        cached = [self.cache.get(self._key(question)) for question in questions]
        answers = [-1 if answer is None else int(answer) for answer in cached]
        if new := [index for index, answer in enumerate(answers) if answer < 0]:
            with progress_bar(f"asking {self.name}", len(new)) as bar:
                for index in new:
                    answers[index] = int(self.log_likelihoods(questions[index]).argmax())
                    self.cache.put(self._key(questions[index]), np.array(answers[index]))
                    bar.update()
        return answers

    def log_likelihoods(self, question: Question) -> np.ndarray:
        """Scores each choice as the model's whole reply. Decoding would judge by first tokens."""
        model, tokenizer = self._loaded
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": question.text}]
            asked = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True
            )
        else:
            asked = tokenizer(question.text)
        replies = tokenizer(list(question.choices), add_special_tokens=False)["input_ids"]
        replies = [[*reply, tokenizer.eos_token_id] for reply in replies]
        lengths = np.array([len(reply) for reply in replies])
        # Padding comes last, where no earlier token can attend to it.
        padded = [reply + reply[-1:] * (lengths.max() - len(reply)) for reply in replies]

        import torch

        prompt, labels = (torch.tensor([asked["input_ids"]]), torch.tensor(padded))
        with torch.inference_mode():
            if model.config.is_encoder_decoder:
                read = model.get_encoder()(prompt).last_hidden_state.expand(len(labels), -1, -1)
                logits = model(encoder_outputs=(read,), labels=labels).logits
            else:
                whole = torch.cat([prompt.expand(len(labels), -1), labels], dim=1)
                logits = model(whole).logits[:, prompt.shape[1] - 1 : -1]
            by_token = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0].numpy()
        return np.where(np.arange(lengths.max()) < lengths[:, None], by_token, 0).sum(axis=1)

    def _key(self, question: Question) -> str:
        digest = hashlib.sha256(json.dumps([self.name, question]).encode()).hexdigest()
        return f"answers/{digest[:2]}/{digest[2:32]}"

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        with quiet_transformers() as transformers:
            try:
                safe = {"trust_remote_code": False}
                config = transformers.AutoConfig.from_pretrained(self.name, **safe)
                kind = (
                    "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
                )
                model = getattr(transformers, kind).from_pretrained(
                    self.name, use_safetensors=True, dtype="float32", **safe
                )
                tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **safe)
            except Exception as error:  # the hub client's errors share no base class
                raise UserError(
                    f"concepts.model={self.name!r} could not be loaded ({type(error).__name__}). "
                    "Give the hub name or folder of an instruction-tuned model with safetensors."
                ) from error
        return model, tokenizer  # on the CPU, since JAX takes most of an accelerator's memory
