"""The paper's prompted extraction: a language model answers questions, from a closed list."""

import hashlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from comem_jax.backbones.library import quiet_transformers
from comem_jax.concepts.parser import Parser
from comem_jax.concepts.vocabulary import Vocabulary
from comem_jax.display import progress_bar
from comem_jax.types import ArrayStore, Concept, Parse, Triplet, UserError

_BATCH = 16
_MAX_CHARACTERS = 1000  # of a caption; a trunk reads far fewer
_MAX_CONCEPTS = 16  # of each kind in a caption


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...]


Answerer = Callable[[Sequence[Question]], list[int]]


class PromptedParser:
    """`spotter` finds the vocabulary's concepts in a caption, and the model says how they relate.

    It is asked which entity each attribute describes, and how each entity stands to the next.
    """

    def __init__(self, spotter: Parser, vocabulary: Vocabulary, answer: Answerer) -> None:
        self.spotter, self.vocabulary, self.answer = spotter, vocabulary, answer
        self._relations = [r.name for r in vocabulary.relations if r.head_kind == "entity"]

    def parse(self, captions: Sequence[str]) -> list[Parse]:
        spotted = self.spotter.parse(captions)
        asked = [self._questions(*pair) for pair in zip(captions, spotted, strict=True)]
        questions = list(
            dict.fromkeys(q for group in asked for q, _ in group if len(q.choices) > 1)
        )
        answers = dict(zip(questions, self.answer(questions), strict=True))
        chosen = [[meanings[answers.get(q, 0)] for q, meanings in group] for group in asked]
        return [
            Parse(parse.concepts, tuple(triplets))
            for parse, triplets in zip(spotted, chosen, strict=True)
        ]

    def _questions(self, caption: str, parse: Parse) -> list[tuple[Question, list[Triplet]]]:
        """Each question, with the triplet that each of its choices stands for."""
        caption = caption[:_MAX_CHARACTERS]
        entities = [c for c in parse.concepts if c.kind == "entity"][:_MAX_CONCEPTS]
        attributes = [c for c in parse.concepts if c.kind == "attribute"][:_MAX_CONCEPTS]
        questions = []
        for attribute in attributes if entities else ():
            relation = self._type_of(attribute, parse)
            text = f"{caption}\n\nAnswer from the text above. What is {attribute.name}?"
            choices = tuple(entity.name for entity in entities)
            meanings = [Triplet(attribute, relation, entity) for entity in entities]
            questions.append((Question(text, choices), meanings))
        for head, tail in pairwise(entities):
            names = self._relations
            if self.vocabulary.dynamic:
                own = (t.relation for t in parse.triplets if t.head.kind == "entity")
                names = list(dict.fromkeys([*names, *own]))
            text = f"{caption}\n\nAnswer from the text above. What is true of the {head.name}?"
            choices = tuple(f"{name} the {tail.name}" for name in names)
            questions.append((Question(text, choices), [Triplet(head, n, tail) for n in names]))
        return questions

    def _type_of(self, attribute: Concept, parse: Parse) -> str:
        usual = next((t.relation for t in parse.triplets if t.head == attribute), "state")
        return self.vocabulary.describing(attribute.name, usual)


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
        answers = {question: self.cache.get(self._key(question)) for question in questions}
        new = sorted((q for q in answers if answers[q] is None), key=lambda q: len(q.text))
        if new:
            with progress_bar(f"asking {self.name}", len(new)) as bar:
                for batch in (new[i : i + _BATCH] for i in range(0, len(new), _BATCH)):
                    for question, choice in zip(batch, self._generate(batch), strict=True):
                        answers[question] = np.array(choice)
                        self.cache.put(self._key(question), np.array(choice))
                    bar.update(len(batch))
        return [int(np.asarray(answers[question])) for question in questions]

    def _key(self, question: Question) -> str:
        digest = hashlib.sha256(json.dumps([self.name, question]).encode()).hexdigest()
        return f"answers/{digest[:2]}/{digest[2:32]}"

    def _generate(self, questions: Sequence[Question]) -> list[int]:
        """Greedy decoding, in which only the tokens that go on with some choice are allowed."""
        model, tokenizer = self._loaded
        texts, end = [question.text for question in questions], tokenizer.eos_token_id
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        special = not tokenizer.chat_template
        inputs = tokenizer(texts, return_tensors="pt", padding=True, add_special_tokens=special)
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        choices = [
            [[*ids, end] for ids in tokenizer(list(q.choices), add_special_tokens=False).input_ids]
            for q in questions
        ]

        def allowed(row: int, ids: Any) -> list[int]:
            said = ids[start:].tolist()
            going_on = [c[len(said) :] for c in choices[row] if c[: len(said)] == said]
            return [rest[0] for rest in going_on if rest] or [end]

        with quiet_transformers():
            outputs = model.generate(
                **inputs.to(model.device),
                prefix_allowed_tokens_fn=allowed,
                max_new_tokens=max(len(choice) for row in choices for choice in row),
                do_sample=False,
                num_beams=1,
                eos_token_id=end,
                pad_token_id=tokenizer.pad_token_id,
            )
        return [
            next(index for index, choice in enumerate(row) if said[: len(choice)] == choice)
            for row, said in zip(choices, outputs[:, start:].tolist(), strict=True)
        ]

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        with quiet_transformers() as transformers:
            try:
                safe = {"trust_remote_code": False}
                two_stacks = transformers.AutoConfig.from_pretrained(
                    self.name, **safe
                ).is_encoder_decoder
                kind = "AutoModelForSeq2SeqLM" if two_stacks else "AutoModelForCausalLM"
                model = getattr(transformers, kind).from_pretrained(
                    self.name, use_safetensors=True, dtype="float32", **safe
                )
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.name, padding_side="right" if two_stacks else "left", **safe
                )
            except Exception as error:  # the hub client's errors share no base class
                raise UserError(
                    f"concepts.model={self.name!r} could not be loaded ({type(error).__name__}). "
                    "Give the hub name or folder of an instruction-tuned model with safetensors."
                ) from error
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return model, tokenizer
