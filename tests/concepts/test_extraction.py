"""Concepts from word lists, supplied triplets, a language model and a dynamic schema."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from comem_jax import UserError, load_config
from comem_jax.common.snapshots import Snapshot
from comem_jax.concepts import ConceptSettings, Extractor, RuleParser
from comem_jax.concepts.parsers.prompted import LanguageModel, PromptedParser, Question
from comem_jax.concepts.parsers.vocabulary import Vocabulary
from comem_jax.concepts.parsers.word_lists import WordListParser
from comem_jax.data.scenes.captioned import scene_task
from comem_jax.features.cache import FeatureCache

CLINIC = """
entities = ["nodule", "left lung", "lung", "Rib", "裙子", "腰带"]
[attributes]
margin = ["smooth", "ground-glass"]
colour = ["红色"]
[relations]
inside = ["in", "within"]
touching = ["abuts", "配"]
"""


def extractor(tmp_path, vocabulary="", **changes):
    if vocabulary:
        (tmp_path / "words.toml").write_text(vocabulary, "utf-8-sig")
        changes["vocabulary"] = str(tmp_path / "words.toml")
    settings = ConceptSettings(**load_config().concepts.to_dict() | changes)
    return Extractor(settings, FeatureCache(tmp_path / "cache", 10**8), min_images=2)


def said(parser, *captions, **given):
    parses = parser.parse(captions, **given)
    return {(h.name, relation, t.name) for parse in parses for h, relation, t in parse.triplets}


def test_word_lists_take_the_longest_term_in_any_language(tmp_path):
    parser = extractor(tmp_path, CLINIC)
    assert said(parser, "Ground glass nodules within the LEFT LUNG. A rib is smooth.") == {
        ("ground-glass", "margin", "nodule"),
        ("nodule", "inside", "left lung"),
        ("smooth", "margin", "rib"),
    }
    assert said(parser, "夏季红色裙子配腰带") == {
        ("红色", "colour", "裙子"),
        ("裙子", "touching", "腰带"),
    }
    assert said(parser, "the rib is smooth, a ground glass, smooth 1.5 cm nodule") == {
        ("smooth", "margin", "rib"),
        ("ground-glass", "margin", "nodule"),
        ("smooth", "margin", "nodule"),
    }
    other_scripts = WordListParser(Vocabulary.from_toml('entities = ["कील", "고양이"]', "")).parse(
        ["काला", "고양이가"]
    )
    assert [len(parse.concepts) for parse in other_scripts] == [0, 1]
    assert parser.parse(["a red dog on a sofa"])[0].concepts == ()
    assert [relation.name for relation in parser.relations] == [
        "margin",
        "colour",
        "inside",
        "touching",
    ]


@given(st.text() | st.lists(st.sampled_from(["rib", "in", "smooth", "lung", "."])).map(" ".join))
def test_word_lists_give_only_listed_words_and_whole_triplets(caption):
    vocabulary = Vocabulary.from_toml(CLINIC, "")
    [(concepts, triplets)] = WordListParser(vocabulary).parse([caption])
    assert {concept.name for concept in concepts} <= {*vocabulary.entities, *vocabulary.attributes}
    assert all({head, tail} <= set(concepts) and head != tail for head, _, tail in triplets)


def test_a_schema_without_entities_renames_what_the_rules_find(tmp_path):
    parser = extractor(tmp_path, '[relations]\nsupported = ["on"]\nmounted = ["riding"]')
    assert said(parser, "a red cup sitting on a table", "a girl rides a horse near a tree") == {
        ("red", "colour", "cup"),
        ("sitting", "action", "cup"),
        ("cup", "supported", "table"),
        ("girl", "mounted", "horse"),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# later", "lists no words"),
        ("entities = [dog]", "line 1"),
        ('entity = ["dog"]', "has 'entity', but takes"),
        ('entities = "dog"', "entities must be a list"),
        ('attributes = ["red"]', "must be a table"),
        ('[relations]\na = ["x"]\nb = ["X"]', "'x' is under both"),
        ('[attributes]\non = ["x"]', "share a name"),
    ],
)
def test_a_wrong_vocabulary_is_named_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=f"words.toml: .*{message}"):
        extractor(tmp_path, text).check()


def test_a_vocabulary_may_grow_or_go_and_relations_keep_their_places(tmp_path):
    first = extractor(tmp_path, CLINIC)
    first.parse([])
    saved = Snapshot({}, json.loads(json.dumps(first.snapshot().facts)))
    later = extractor(tmp_path, CLINIC.replace("inside =", "above = []\ninside ="))
    later.restore(saved)
    assert said(later, "rib above lung") and later.relations[:-1] == first.relations

    (tmp_path / "words.toml").unlink()
    later.restore(saved)
    assert said(later, "a nodule in a lung") == {("nodule", "inside", "lung")}


def test_supplied_triplets_replace_the_parser_for_their_caption_only(tmp_path, caplog):
    triplets = (("Rot", "color", "Auto"), ("Mann", "rides", "Pferd"), ("Auto", "tows", "Boot"))
    captions, supplied = ["a blue cat", "a green dog"], [triplets, None]
    assert said(extractor(tmp_path), *captions, supplied=supplied) == {
        ("rot", "colour", "auto"),
        ("mann", "riding", "pferd"),
        ("green", "colour", "dog"),
    }
    loose = (("the cars", "colour", "red"), ("men", "is riding", "a horse"))
    assert said(extractor(tmp_path), "", supplied=[loose]) == {
        ("red", "colour", "car"),
        ("man", "riding", "horse"),
    }
    assert "no relation for 'tows'" in caplog.text
    dynamic = extractor(tmp_path, dynamic_schema=True)
    assert ("auto", "tows", "boot") in said(dynamic, *captions * 2, supplied=supplied * 2)


def test_a_dynamic_schema_takes_in_frequent_relations_while_it_has_room(tmp_path):
    captions = ["a boy kicks a ball"] * 3 + ["a girl throws a stick"] * 2 + ["a man paints a wall"]

    def relations(**changes):
        triplets = said(extractor(tmp_path, **changes), *captions)
        return {relation for _, relation, _ in triplets} - {"action"}

    assert relations() == {"interacting with"}
    assert relations(dynamic_schema=True) == {"kicking", "throwing"}
    assert relations(dynamic_schema=True, max_relations=31) == {"kicking"}
    with pytest.raises(UserError, match=r"30 relations, and concepts\.max_relations is 9"):
        relations(max_relations=9)


def test_the_models_answers_decide_the_triplets():
    parser = PromptedParser(RuleParser(), Vocabulary(), lambda asked: [-1] * len(asked))
    assert said(parser, "a red cat near a dog on a mat") == {
        ("red", "colour", "mat"),
        ("cat", "on", "dog"),
        ("dog", "on", "mat"),
    }


@pytest.mark.parametrize("kind", ["t5", "chat"])
def test_a_model_gives_its_likeliest_choice_and_is_asked_once(tmp_path, tiny, kind):
    (torch := pytest.importorskip("torch")).manual_seed(0)
    tokenizer, size = tiny.tokenizer, {"vocab_size": len(tiny.tokenizer)}
    if kind == "t5":
        config = transformers.T5Config(
            **size, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0
        )
        model = transformers.T5ForConditionalGeneration(config)
    else:
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**size, n_embd=8, n_layer=1, n_head=1)
        )
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    settings = json.loads((file := tmp_path / "model/tokenizer_config.json").read_text())
    template = {"chat_template": "{{ messages[0].content }} so"} if kind == "chat" else {}
    file.write_text(json.dumps(settings | template | {"eos_token": "</s>"}))

    choices = ("on", "on top", "under it", "near", "left of")
    questions = [Question(f"question {'ab ' * n}", choices[n % 3 :]) for n in range(6)]
    cache = FeatureCache(tmp_path / "cache", 10**8)
    answers = LanguageModel(str(tmp_path / "model"), cache)(questions)

    def log_likelihood(question, choice):
        asked = tokenizer(question + " so" * (kind == "chat")).input_ids
        reply = [*tokenizer(choice).input_ids, 0]
        inputs = (asked, reply) if kind == "t5" else (asked + reply, [-100] * len(asked) + reply)
        ids, labels = (torch.tensor([row]) for row in inputs)
        return -model.eval()(input_ids=ids, labels=labels).loss.item() * len(reply)

    for answer, question in zip(answers, questions, strict=True):
        expected = [log_likelihood(question.text, choice) for choice in question.choices]
        found = LanguageModel(str(tmp_path / "model"), cache).log_likelihoods(question)
        assert found == pytest.approx(expected, abs=1e-3) and answer == found.argmax()

    (tmp_path / "model/model.safetensors").unlink()
    assert LanguageModel(str(tmp_path / "model"), cache)(questions) == answers
    with pytest.raises(UserError, match=r"concepts\.model=.* could not be loaded"):
        LanguageModel(str(tmp_path / "model"), cache)([Question("a new one", choices)])


@pytest.mark.slow
def test_a_small_real_model_finds_most_of_the_scenes_triplets(tmp_path):
    captions = [example.texts[0] for example in scene_task("studio", train=20, val=0, test=0).train]
    prompted = extractor(tmp_path, parser="prompted", model="google/flan-t5-small").parse(captions)
    truth = RuleParser().parse(captions)  # which is exact on these, as test_parser.py shows
    right = [
        t in true.triplets for p, true in zip(prompted, truth, strict=True) for t in p.triplets
    ]
    print(f"{sum(right)} of {len(right)} triplets are right")
    assert sum(right) > 0.7 * len(right)  # guessing would get about 0.57


def test_a_relation_that_few_images_have_stays_out_however_many_captions_they_have(tmp_path):
    for images, is_known in (([0, 0, 0], False), ([0, 0, 1], True)):
        parser = extractor(tmp_path, dynamic_schema=True)
        parser.parse(["a boy kicking a ball"] * 3, images)
        assert any(relation.name == "kicking" for relation in parser.relations) == is_known
