"""A stream of retrieval domains. Every shared setting is here, with its default and its meaning.

python -m comem_jax.main --config=configs/retrieval.py           SigLIP B/16, about 6 minutes
python -m comem_jax.main --config=configs/retrieval.py:smoke     no download, under a minute
python -m comem_jax.main --config=configs/retrieval.py:paper     the paper's recipe
python -m comem_jax.main --config=configs/retrieval.py:private   a run that gives less away
"""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from comem_jax.common.errors import UserError

Changes = Mapping[str, object]  # values by dotted key

DEFAULTS: dict[str, Any] = {
    "seed": 42,
    "method": "comem",  # or "finetune", "joint", or one of those under "rivals"
    "backbone": "google/siglip-base-patch16-224",  # a hub name, a folder, or "tiny"
    "tune": "head",  # what trains: the layers above the cut; or the trunks too, "full" or "lora"
    "deterministic": False,  # on a GPU, give up some speed so that a run repeats bit for bit
    "hub_discount": 0.0,  # try 0.25: rank down what the memory says would fit any query
    "cache_gb": 20.0,  # cap on the cache under $COMEM_CACHE, and on kept pixels; 0 keeps neither
    "keep_features": True,  # else a task's entries leave that cache when the task ends
    "report": True,  # write report.html and plots/ when the run ends
    "profile_steps": 0,  # trace this many steps, after the first, into the workdir's tensorboard/
    "data": {
        "root": "",  # a folder with a subfolder or file per task; empty for the built-in scenes
        "tasks": "",  # which, in order, separated by commas; empty for all
        "builtin": "retrieval",  # or classification, segmentation, svlc, vqacl, clove, mixed
        "scenes": {"train": 120, "val": 48, "test": 48},  # images in each built-in domain
        "format": "",  # empty to recognise it from the files; docs/data.md has the names
        "image_column": "",  # empty to look for the usual names
        "caption_column": "",  # likewise; several are separated by commas
        "label_column": "",  # likewise, for a class, an answer, or whether a statement is true
        "kind": "",  # such as "classification" or "segmentation", for data that fits another too
        "template": "",  # a class's prompt; empty for the task's template.txt or "a photo of a {}."
        "images": "",  # a folder to look for images in, before the task's own
        "encoding": "",  # empty for UTF-8, UTF-16 or Windows-1252
        "held_out_share": 0.1,  # for each of val and test, where the data has neither
        "held_out_most": 5000,  # images in each of those two; the rest train. 0 for no cap
        "split_column": "",  # empty to find it by its values; "none"; "legacy" (docs/splits.md)
        "keep_splits": False,  # train on an image even if the data also holds it out
        "whole_texts": False,  # an image's text file is one caption, not a caption a line
        "one_task": False,  # the folder is one task, though its subfolders or files look like many
        "max_skipped_share": 0.05,  # more unusable images or rows than this stop the run
        "interleave": "",  # a second folder of tasks, to be spread evenly among the first's
        "length": 0,  # above 0, the tasks under root are cut until the stream has this many
        "order": "default",  # or "long_tail_first", "low_to_high_npmi"
        "svlc": {"splits": ""},  # the authors' split as JSON; empty to split by a hash
        "vqacl": {
            "skills": "ten",  # or "four": recognition, judge, count and color
            "by_group": True,  # a task for each skill and object group; else for each skill
            "unseen_group": 5,  # trained in the first skill only, tested in the rest; 0 for none
        },
        "clove": {
            "stream": "scene",  # or "function"
            "order": "",  # the stages' letters; empty for abcdef or oarlks
        },
    },
    "evaluate": {
        "split": "test",  # choose settings on "val"
        "keep_held_out": False,  # save each held-out example's features, to score once it is gone
        "watch": "",  # folders or files to score after every task and never train on, with commas
        "every": 1,  # score all tasks after every Nth and the last; between, only the one learned
    },
    "checkpoint": {
        "every_steps": 500,  # also at each task's end, on SIGTERM and on Ctrl-C
        "keep": 2,  # mid-task checkpoints older than this many are removed
    },
    "train": {
        "learning_rate": 3e-4,  # the student's peak; it decays on a cosine within each task
        "towers": "both",  # which may change; with "text", an index of images stays valid for good
        "epochs": 10,  # for each task
        "epochs_for": "",  # but for these, each a task's name, format or kind: "maps=6,vqa=4"
        # "val" keeps as much of a task's change as val says is best, down to none; or "all".
        "keep": "auto",  # which is "val" for comem, and "all" for the other methods
        # CoMem confines the heads' change to the task's own features, to keep what they knew.
        "protection": 0.3,  # how closely; 0 for not at all, as is always so with tuned trunks
        "noise": 0.0,  # CoMem adds it to the real features in each step, as memory.noise counts it
        "batch_size": 120,  # real pairs in a step, over all devices
        "weight_decay": 1e-4,
        "clip_norm": 1.0,
        "logit_scale": 40.0,  # of the training losses; the checkpoint's own is left alone
    },
    "trunk": {  # for tune="full" and "lora"
        "blocks": 0,  # how many of each tower's top blocks train; 0 for all, and the embeddings
        "learning_rate": 1e-5,
        "lora_rate": 3e-4,  # in its place, for the adapters
        "lora_rank": 8,
        "lora_millions": 0.0,  # above 0, the highest rank that has no more parameters than this
        # A step that would not fit the device gets these two unasked.
        "remat": False,  # run each block again in the backward pass, to save memory
        "micro_batch": 0,  # above 0, the most pairs in the trunks at once, over all devices
        "float32": False,  # in place of an accelerator's bfloat16; this holds for frozen trunks too
        "bfloat16": False,  # on a CPU too, which is faster if that has AMX
    },
    "mesh": {"fsdp": 1},  # so many devices share one copy of the weights and the optimizer's state
    "fusion": {  # the head for matching, and the one for VQA
        "head": "attending",  # the text attends over regions; or "pooled", which sees none
        "hidden": 256,
        "learning_rate": 1e-3,  # "pooled" does better with 2e-3
        "fewest_steps": 100,  # a small VQA task gets more epochs, so that replay can keep up
        "trains_embeddings": False,  # in their tasks; tuned trunks and Eq. 13, 15 or 16 imply it
        "new_answers": 1000,  # the most that one task may add to the vocabulary, commonest first
        "spread": 2.0,  # for "pooled" and for classes, in place of replay.spread
        "jitter": 0.6,  # the same for "attending", whose replay is drawn around single anchors
        "crossed": True,  # CoMem also asks its replayed questions of a VQA task's own images
        "blind": False,  # ignore the image: the control for what the text alone gives away
    },
    "decoder": {  # the head for segmentation
        "hidden": 128,
        "learning_rate": 2e-3,
        "jitter": 1.0,  # as fusion.jitter
        "batch_size": 8,  # in place of train.batch_size, as one image has hundreds of patches
    },
    "classes": {
        # "memory" reads a classifier from the memory; "heads" trains the heads on class prompts.
        "classifier": "memory",  # tuned trunks and most rivals always use "heads"
        "noise": 0.0,  # above 0, "memory" keeps only noised sums, as privacy.epsilon has it do
        "logit_scale": 100.0,  # in place of train.logit_scale, for "heads"
    },
    "privacy": {  # differential privacy, for classification alone; see docs/privacy.md
        "epsilon": 0.0,  # above 0, each task is one release with this guarantee for each image
        "delta": 1e-5,
        "classes": "",  # a file of the task's class names, if its folders and val do not give them
    },
    "teacher": {
        "kind": "previous",  # the model after the last task; or "initial", or "ema" of the student
        "decay": 0.999,  # for "ema"
    },
    "loss": {  # the weights of Eq. 12; 0 removes a term
        "distillation": 3.0,  # Eq. 14; noise points every way, so more would hinder learning
        "feature_weight": 0.5,  # beta, within Eq. 14
        "outputs": 10.0,  # Eq. 14 on the outputs of the fusion heads and the decoder
        "trunk": 10.0,  # holds tuned trunks to their features on the current task, after the first
        "replay_contrast": 0.0,  # the replay half of Eq. 13; off, as docs/results.md explains
        "poe": 0.0,  # Eq. 15; likewise
        "relation": 0.0,  # Eq. 16; likewise
        "generator": 0.5,  # Eq. 10
        "hull": 0.0,  # Eq. 11; off, as it gains nothing for its time
        "edge": 1.0,  # fits edge anchors to the stored edge embeddings
        "warmup_epochs": 1,  # at the start of each task, without Eq. 15 and 16
        "warmup_distillation": 0.5,  # the share of its weight that Eq. 14 has meanwhile
    },
    "concepts": {
        "parser": "rules",  # or "prompted", which asks a language model
        "model": "google/flan-t5-base",  # that model: a hub name or a folder
        "vocabulary": "",  # a TOML file of your own words and relations; see docs/concepts.md
        "dynamic_schema": False,  # add the captions' own relations to the schema, task by task
        "max_relations": 64,  # the most that the schema may ever hold
    },
    "verifier": {
        "images": 2048,  # induction looks at no more than this many of a task's images
        "held_out_share": 0.2,  # of those, for calibration and thresholds
        "max_concepts": 128,  # the most frequent of each task are verified
        "model": "teacher",  # or "student", which then judges its own evidence
        "projection": "low_rank",  # or "dense", one for each concept
        "rank": 64,
        "temperature": 0.01,  # of the soft maximum over regions, Eq. 2
        "fit_steps": 30,
        "fit_rate": 3e-4,
        "recheck": False,  # judge the rejected claims again when the task ends, in a second pass
    },
    "gate": {
        "confidence": 0.6,  # gamma: the least confidence of an accepted claim
        "head_weight": 1.0,  # the three alphas of Eq. 3
        "relation_weight": 0.5,
        "tail_weight": 1.0,
        "entropy_quantile": 0.9,  # sets xi so that this share of held-out data passes
        "entropy_nats": 0.0,  # above 0, a fixed xi instead
    },
    "memory": {
        "budget_mb": 2.0,  # 10^6 bytes, for all anchors, prototypes and edge embeddings
        "prototype_share": 0.15,  # of a full budget; this caps the number of concepts
        "edge_share": 0.05,
        "anchors_per_concept": 8,
        "paired": True,  # an anchor holds an image's and its caption's feature; else one token
        "pool_size": 5,  # different images averaged into each stored vector, at least
        "full_pool": 20,  # as many as an anchor takes if it can; the task's mean makes up for fewer
        "noise": 1.25,  # added once to each stored vector, in units of the features' deviation
        "head_share": 0.4,  # of that, for a task head's anchors, which must stay apart by label
        "secret_noise": False,  # draw it from the system, and not from a hash of the images
        "keep_unnamed": True,  # also make anchors of the images that no concept claims
        "prototype_rate": 0.1,  # alpha of Eq. 4
        "anchor_decay": 0.95,  # lambda of Eq. 5, for each task of age
        "count_half_life": 3.0,  # in tasks
        "merge_text_cosine": 0.8,  # synonyms are at least this close in both, once centred
        "merge_prototype_cosine": 0.7,
    },
    "sampler": {
        "subgraphs": 32,  # in a step
        "current_share": 0.125,  # of those, from the task being learned
        "max_nodes": 6,  # K_max
        "max_edges": 4,
        "max_anchors": 16,
        "negatives": 8,  # for each edge, Eq. 16
        "npmi": True,  # the four stages of Table 6
        "dpp": True,
        "steiner": True,
        "metropolis": True,
        "npmi_weight": 1.0,  # lambda_1 and lambda_2 of Eq. 6
        "edge_weight": 0.1,
    },
    "replay": {
        "samples": 4,  # from each subgraph
        "span_noise": True,  # draw from the anchors' covariance; else from its diagonal
        "spread": 1.0,  # multiplies the noise of the features that the student sees
        "entropy_gate": True,  # Eq. 14
        "stop_gradient": True,  # only Eq. 10 and 11 train the generator
        "generator_loss": "mmd",  # or "sinkhorn"
        "relation_kernel": 0.0,  # lambda_rel of Eq. 10; 0 for a plain RBF kernel, which is faster
        "node_anchors": True,  # else a subgraph's words alone must steer the generator to its own
        "edge_anchors": True,  # whether Z_S has them
        "hull_margin": 0.1,  # delta of Eq. 11, relative to the anchors' norm
        "rank": 64,  # of h_S
        "relation_rank": 4,  # of each R_r
        "aggregator_hidden": 128,
        "edge_hidden": 128,
        "generator_hidden": 128,
        "aggregator_rate": 1e-4,  # the other two optimizer groups' peak learning rates
        "generator_rate": 2e-4,
    },
    "rivals": {  # each rival's file adds a section of its own here; docs/rivals.md lists them
        "reference": "",  # outside pairs for zscl, zaf and gift; empty for the built-in scenes
        "reference_images": 256,  # the most that are taken of those
    },
}

PRESETS: dict[str, Changes] = {
    "smoke": {
        "backbone": "tiny",
        "data.scenes.train": 96,
        "data.scenes.val": 24,
        "data.scenes.test": 24,
        "train.learning_rate": 3e-3,
        "train.epochs": 6,
        "train.protection": 0.0,  # a random model knows nothing to protect
        "train.batch_size": 32,
        "train.logit_scale": 10.0,
        "classes.logit_scale": 10.0,
        "fusion.learning_rate": 2e-3,
        "fusion.fewest_steps": 0,
        "gate.confidence": 0.5,  # a random model is seldom surer than that
        "memory.budget_mb": 0.02,
        "memory.full_pool": 0,  # so few scenes would make hardly any anchors
        "memory.noise": 0.0,
        "sampler.subgraphs": 8,
        "replay.samples": 4,
        "rivals.reference_images": 32,
    },
    # docs/privacy.md says what this protects against, and what it does not.
    "private": {
        "memory.pool_size": 20,
        "memory.noise": 1.5,
        "memory.head_share": 1.0,
        "memory.secret_noise": True,
        "classes.noise": 0.8,
        "train.noise": 1.0,
        "train.epochs": 4,
        "train.protection": 0.0,  # it would put the features' directions into the weights
    },
    # Appendix A.1.2, with none of our additions. docs/method.md lists what still differs.
    "paper": {
        "backbone": "openai/clip-vit-base-patch16",
        "tune": "full",
        "train.learning_rate": 5e-5,
        "fusion.learning_rate": 5e-5,
        "fusion.fewest_steps": 0,
        "fusion.crossed": False,
        "fusion.trains_embeddings": True,
        "trunk.learning_rate": 5e-5,
        "loss.trunk": 0.0,
        "train.epochs": 5,
        "train.epochs_for": "iapr=6,rsicd=6,ecommerce=6,matching=4",
        "train.batch_size": 256,
        "train.keep": "all",
        "train.protection": 0.0,
        "train.logit_scale": 100.0,
        "loss.distillation": 1.0,
        "loss.feature_weight": 0.5,
        "loss.outputs": 1.0,
        "fusion.spread": 1.0,
        "loss.replay_contrast": 1.0,
        "loss.poe": 0.5,
        "loss.relation": 0.5,
        "loss.hull": 0.1,
        "loss.warmup_distillation": 0.2,
        "verifier.images": 16384,
        "verifier.max_concepts": 2048,
        "verifier.temperature": 0.07,
        "verifier.recheck": True,
        "gate.entropy_nats": 1.5,
        "memory.budget_mb": 98.0,  # 64K tokens of 768 values in 16 bits
        "memory.paired": False,
        "memory.pool_size": 1,
        "memory.full_pool": 0,
        "memory.noise": 0.0,
        "memory.keep_unnamed": False,
        "sampler.subgraphs": 8,
        "sampler.max_edges": 8,
        "sampler.max_anchors": 48,
        "replay.samples": 16,
        "replay.span_noise": False,
        "replay.spread": 1.0,
        "replay.relation_kernel": 0.5,
        "replay.aggregator_hidden": 1024,
        "replay.edge_hidden": 512,
    },
}


def all_defaults() -> dict[str, Any]:
    """`DEFAULTS`, with the settings that each method declares for itself."""
    from comem_jax.methods import METHODS  # only now, as it imports JAX

    own = {name: method.settings._asdict() for name, method in METHODS.items() if method.settings}
    return DEFAULTS | {"rivals": DEFAULTS["rivals"] | own}


def get_config(preset: str = "") -> ConfigDict:
    return derived({}, PRESETS, preset)


def derived(changes: Changes, presets: Mapping[str, Changes], preset: str) -> ConfigDict:
    """Applies to the defaults another config's `changes`, this file's `preset`, and its own."""
    if preset and preset not in (known := {**PRESETS, **presets}):
        raise UserError(f"There is no preset {preset!r}. Choose from: {', '.join(known)}.")
    config = ConfigDict(all_defaults())
    for layer in (changes, PRESETS.get(preset, {}), presets.get(preset, {})):
        config.update_from_flattened_dict(layer)
    return config.lock()
