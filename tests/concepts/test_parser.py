import os
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from comem_jax.common.records import Concept, Parse
from comem_jax.concepts.parsers import lexicon
from comem_jax.concepts.parsers.rules import RuleParser
from comem_jax.concepts.parsers.words import ing_form, singular
from comem_jax.concepts.schema import RELATIONS


def parse(caption, corpus=()):
    return RuleParser().parse([caption, *corpus])[0]


def edges(caption, corpus=()):
    triplets = parse(caption, corpus).triplets
    return {f"{head.name}/{relation}/{tail.name}" for head, relation, tail in triplets}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        (
            "a man in a red shirt is riding a horse",
            "red/colour/shirt, man/in/shirt, man/riding/horse",
        ),
        ("the dog is black and white", "black/colour/dog, white/colour/dog"),
        ("a dog runs", "running/action/dog"),
        ("goats climb", "climbing/action/goat"),
        ("The goat jumped.", "jumping/action/goat"),
        ("a chef stirs the soup", "stirring/action/chef, chef/interacting with/soup"),
        ("a smiling nurse", "smiling/action/nurse"),
        ("two gray wolves", "grey/colour/wolf"),
        ("a light blue vase", "blue/colour/vase"),
        ("an orange in an orange bowl", "orange/colour/bowl, orange/in/bowl"),
        ("a table made of wood", "wood/material/table"),
        ("a wooden table", "wood/material/table"),
        ("a clown wears a hat and boots", "clown/wearing/hat, clown/wearing/boot"),
        ("a cat and a fox sleep in a barn", "sleeping/action/cat, sleeping/action/fox, "
         "cat/in/barn, fox/in/barn"),
        ("a monk holds a cup and a nun sings", "monk/holding/cup, singing/action/nun"),
        ("a monk holds a cat wearing a bell", "monk/holding/cat, cat/wearing/bell"),
        ("a monk sits on a bench holding a cup", "sitting/action/monk, monk/on/bench, "
         "monk/holding/cup"),
        ("a monk smiles while holding cups", "smiling/action/monk, monk/holding/cup"),
        ("a group of tourists looking at a statue", "tourist/watching/statue"),
        ("a castle surrounded by a moat", "moat/around/castle"),
        ("behind the barn is a tractor", "tractor/behind/barn"),
        ("near the barn, a hen sleeps", "hen/near/barn, sleeping/action/hen"),
        ("a cat that isn't black", ""),
        ("a cat with no collar", ""),
        ("a cat next to a cat", ""),
        ("a zorp under a blicket", "zorp/under/blicket"),
        ("white, shiny, coiled ropes", "white/colour/rope, shiny/state/rope, coiled/state/rope"),
        ("Black Steel Watches", "black/colour/watch, steel/material/watch"),
    ],
)  # fmt: skip
def test_edges(caption, expected):
    assert edges(caption) == set(filter(None, expected.split(", ")))


@pytest.mark.parametrize("shape", ["circle", "square", "triangle", "cross", "ring", "diamond"])
@pytest.mark.parametrize(
    ("phrase", "relation"),
    [
        ("to the left of", "left of"),
        ("to the right of", "right of"),
        ("above", "above"),
        ("below", "under"),
    ],
)
def test_scene_of_shapes(shape, phrase, relation):
    assert edges(f"a small red striped {shape} {phrase} a large blue metal star") == {
        f"small/size/{shape}",
        f"red/colour/{shape}",
        f"striped/state/{shape}",
        "large/size/star",
        "blue/colour/star",
        "metal/material/star",
        f"{shape}/{relation}/star",
    }


def test_product_title():
    title = "Acme Men Navy Blue Sports Shoes"
    assert {name for name, kind in parse(title).concepts if kind == "entity"} == {"man", "shoe"}
    assert edges(title) == {
        "acme/state/shoe",
        "navy/colour/shoe",
        "blue/colour/shoe",
        "sport/state/shoe",
    }


def test_bare_words_are_nodes():
    assert parse("pebbles, 12, the, glossy") == Parse(
        (Concept("pebble", "entity"), Concept("glossy", "attribute")), ()
    )


def test_the_corpus_decides_what_a_leading_noun_is_and_is_then_forgotten():
    parser = RuleParser()
    assert Concept("zorp", "entity") in parser.parse(["a zorp box", "a red zorp"])[0].concepts
    assert Concept("zorp", "attribute") in parser.parse(["a zorp box"])[0].concepts


@pytest.mark.parametrize(
    "pair",
    ["dogs dog", "boxes box", "puppies puppy", "ties tie", "children child", "horses horse",
     "dresses dress", "buses bus", "bus bus", "glass glass", "jeans jeans"],
)  # fmt: skip
def test_singular(pair):
    word, expected = pair.split()
    assert singular(word) == expected


def test_ing_form():
    verbs = ["run", "ride", "lie", "ski", "play", "eat"]
    expected = ["running", "riding", "lying", "skiing", "playing", "eating"]
    assert [ing_form(verb) for verb in verbs] == expected


@pytest.mark.parametrize("caption", ["", " ", "?!...", "一只猫", "🐕🐕", "\ud800", "3 of the 40"])
def test_text_without_concepts(caption):
    assert parse(caption) == Parse((), ())


def test_the_lexicon_names_only_relations_of_the_right_kind():
    kinds = {relation.name: relation.head_kind for relation in RELATIONS}
    assert len(kinds) == len(RELATIONS)
    assert {kinds[name] for name in lexicon.ADJECTIVES.values()} == {"attribute"}
    for table in (lexicon.PREPOSITIONS, lexicon.PASSIVES, lexicon.INTERACTIONS):
        assert {kinds[name] for name in table.values() if name} == {"entity"}


FUNCTION_WORDS = "a the two and , . of in on with near by to is not that it 's while 7"
CONTENT_WORDS = "dog dogs man hat red orange glass big runs run riding holding surrounded striped"
word_salad = st.lists(
    st.sampled_from([*FUNCTION_WORDS.split(), *CONTENT_WORDS.split()]), max_size=20
).map(" ".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(word_salad | st.text(), max_size=4))
def test_every_parse_is_well_formed(captions):
    parses = RuleParser().parse(captions)
    assert len(parses) == len(captions)
    for concepts, triplets in parses:
        assert len(set(concepts)) == len(concepts)
        assert len(set(triplets)) == len(triplets)
        for name, _ in concepts:
            assert name.islower()
            assert name not in FUNCTION_WORDS.split()
        for head, relation, tail in triplets:
            assert {head, tail} <= set(concepts)
            assert head != tail
            assert (relation, head.kind) in {(r.name, r.head_kind) for r in RELATIONS}
            assert tail.kind == "entity"


def test_output_does_not_depend_on_hash_order():
    script = (
        "from comem_jax.concepts.parsers.rules import RuleParser;"
        "print(RuleParser().parse(['a big red fox and a hen walked near old stone farm walls']))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("unit", ["n", "a-", "red, ", "a cat and ", "cat on ", "\u0301\u0316"])
def test_long_input_is_fast(unit):
    start = time.process_time()
    parse(unit * 20_000)
    assert time.process_time() - start < 5  # a quadratic step would take minutes
