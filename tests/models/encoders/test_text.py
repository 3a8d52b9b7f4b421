import numpy as np
import pytest

from calibrant_models.encoders.bert.weights import by_length
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.reports.status import Status
from calibrant_models.schema import Text


@pytest.fixture
def reader(encoder):
    settings = Text(max_tokens=32, placeholders=("[REDACTED]",), replace={"veh.": "vehicle", "rd": "road"})
    return TextReader((encoder / "tokenizer.json").read_text(), settings)


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("It rolled over 🚗", Status.OK),
        (None, Status.EMPTY),
        (" \u3000\n", Status.EMPTY),
        (" [redacted] ", Status.PLACEHOLDER),
        ("车辆侧翻", Status.UNREADABLE),
        ("???", Status.UNREADABLE),
        ("\u200b", Status.UNREADABLE),
        ("a \ud800", Status.UNREADABLE),
    ],
)
def test_status(reader, text, status):
    tokens = reader.read([text])
    assert (tokens.status[0], len(tokens.ids[0]) > 0) == (status, status == Status.OK)


def test_normalising_folds_width_and_space_and_replaces_whole_words(reader):
    assert reader.normalise("Ｖ１  veh.\nleft the rd, V2’s third") == "V1 vehicle left the road, V2's third"


@pytest.mark.parametrize("repeats", [100, 100_000])
def test_a_long_text_keeps_its_head_and_tail(reader, repeats):
    tokens = reader.read(["tree " + "road " * repeats + "ditch", "tree ditch"])
    long, short = tokens.ids
    assert (len(long), tokens.truncated.tolist()) == (32, [True, False])
    assert [*long[:2], *long[-2:]] == short.tolist()


def test_special_tokens_in_a_narrative_are_text(reader):
    [ids] = reader.read(["road [SEP] road"]).ids
    assert (ids == ids[-1]).sum() == 1


def test_batches_hold_each_row_once_within_the_budget():
    lengths = np.random.default_rng(0).integers(2, 600, 1000)
    batches = by_length(lengths, 512, 16)
    assert sorted(np.concatenate(batches)) == list(range(1000))
    assert all(len(rows) == 1 or (len(rows) <= 16 and len(rows) * lengths[rows].max() <= 512) for rows in batches)
