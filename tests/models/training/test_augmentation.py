import random
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import calibrant
from calibrant.demo.synthetic import synthetic_reports
from calibrant.tables.source import FileSource
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.schema import Schema, Text, Variable
from calibrant_models.training import train as training
from calibrant_models.training.augmentation.augmenter import Augmenter, Edits
from calibrant_models.training.augmentation.phrases import Phrasebook
from calibrant_models.training.targets import Examples, Targets
from tests.support import tiny

SAYINGS = {  # how each fact is told when it holds, and what may be said when it does not
    "rollover": (["V1 rolled over.", "V1 overturned.", "The rollover ended in a field."], [""]),
    "hit_tree": (
        ["V1 struck a tree.", "V1 contacted a tree."],
        ["", "V1 struck a fence.", "V1 struck the rear of V2."],
    ),
    "unbelted": (["The driver wore no seat belt.", "The driver removed the seat belt."], [""]),
    "ran_sign": (["V1 did not stop at the sign."], ["", "V1 stopped at the sign."]),
}
WIDE = ("intermediate.dense.weight", "intermediate.dense.bias", "output.dense.weight")
SCHEMA = Schema(variables={name: Variable(kind="binary") for name in SAYINGS})


def reports(rows, seed):
    rng, found = random.Random(seed), []
    for text in synthetic_reports(rows, seed)["text"].to_pylist():
        facts = {name: rng.random() < 0.2 for name in SAYINGS}
        said = filter(None, (rng.choice(SAYINGS[name][not true]) for name, true in facts.items()))
        found.append({"text": " ".join([text.split(".")[0] + ".", *said]), **facts})
    return found


def labels_of(rows):
    return Targets.of(SCHEMA, np.array([[row[name] for name in SAYINGS] for row in rows], int))


def test_phrases_are_found_by_counting_and_those_of_a_negative_fact_are_spared():
    rows = reports(1000, 0)
    book = Phrasebook.count([row["text"] for row in rows], labels_of(rows))
    found = {column: {" ".join(phrase.words) for phrase in phrases} for column, phrases in book.phrases.items()}
    assert found[0] >= {"rolled over", "overturned", "rollover"} and found[1] >= {"struck a tree", "tree"}
    assert not any(word in phrase for phrases in found.values() for phrase in phrases for word in ("belt", "stop"))


def test_a_denial_keeps_the_labels_and_an_affirmation_claims_only_its_fact(encoder):
    rows, reader = reports(1000, 0), TextReader((encoder / "tokenizer.json").read_text(), Text())
    texts = [row["text"] for row in rows]
    plain = Examples(reader.read(texts).ids, labels_of(rows))
    drawn = Augmenter(SCHEMA, reader, texts, plain, 0).epoch(plain, Edits(denied=0.18, affirmed=0.15))
    edited = np.array([len(old) != len(new) for old, new in zip(plain.ids, drawn.ids, strict=False)])
    values, known = drawn.targets.values[:1000], drawn.targets.known[:1000]
    changed = values != plain.targets.values
    affirmed = changed.any(axis=1)
    assert (edited & ~affirmed).sum() > 100 and 50 < affirmed.sum() < 150 and edited[affirmed].all()
    assert changed.sum(axis=1).max() == 1 and values[changed].all() and known[changed].all() and known[~affirmed].all()
    np.testing.assert_allclose(drawn.targets.values[1000], plain.targets.values.mean(axis=0), atol=1e-6)


def test_tokens_are_dropped_only_from_reports_that_were_not_edited(encoder):
    rows, reader = reports(500, 0), TextReader((encoder / "tokenizer.json").read_text(), Text())
    texts = [row["text"] for row in rows]
    plain = Examples(reader.read(texts).ids, labels_of(rows))
    whole, thinned = (
        Augmenter(SCHEMA, reader, texts, plain, 0).epoch(plain, Edits(0.3, 0.3, dropped)).ids[:500]
        for dropped in (0, 0.5)
    )
    before, edited, after = (np.array(list(map(len, each))) for each in (plain.ids, whole, thinned))
    assert 100 < (changed := edited != before).sum() < 400 and (after == edited)[changed].all()
    assert (after - 2)[~changed].sum() / (before - 2)[~changed].sum() == pytest.approx(0.5, abs=0.05)


def first_layers(name):
    whole = load_pretrained(name)
    tensors = {key: each for key, each in whole.tensors.items() if not re.match(r"encoder\.layer\.[2-9]", key)}
    for key in tensors.keys() & {
        f"encoder.layer.{n}.{part}" for n in (0, 1) for part in WIDE
    }:  # a third of their units
        tensors[key] = tensors[key][:512] if "intermediate" in key else tensors[key][:, :512].copy()
    shape = replace(whole.architecture, num_hidden_layers=2, intermediate_size=512)
    return replace(whole, architecture=shape, tensors=tensors)


@pytest.fixture(scope="module", params=["full", "fast"])
def taught(tmp_path_factory, request):
    """The default recipe runs on the default encoder's first two layers."""
    folder = tmp_path_factory.mktemp("taught")
    source = FileSource(tiny.save(pa.Table.from_pylist(reports(2500, 1)), folder / "table.parquet"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "load_pretrained", first_layers)
        patch.setattr("joblib.cpu_count", lambda: 1)  # beside other tests, threads only wait for each other
        training.train(SCHEMA, source, training.Options(request.param))[0].save(folder / "bundle")
    return calibrant.load(folder / "bundle")


@pytest.mark.parametrize(
    ("text", "variable", "true"),
    [
        ("V1 did not roll over.", "rollover", False),
        ("No rollover occurred. V1 struck the rear of V2.", "rollover", False),
        ("V1 swerved, missed the tree and struck a fence.", "hit_tree", False),
        ("V1 rolled over.", "rollover", True),
        ("V1 struck a tree.", "hit_tree", True),
        ("The driver wore no seat belt.", "unbelted", True),
        ("V1 did not stop at the sign.", "ran_sign", True),
        ("V1 stopped at the sign.", "ran_sign", False),
    ],
)
def test_a_trained_encoder_reads_negation_and_keeps_negative_facts(taught, text, variable, true):
    openings = [row["text"].split(".")[0] for row in reports(30, 2)]
    p = np.nanmean(taught.score([f"{each}. {text}" for each in openings])[f"{variable}_calibrated_prob"].to_numpy())
    assert p > 0.9 if true else p < 0.25, p
