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


def ids_of(reader, text):
    return reader.read([text]).ids[0].tolist()


@pytest.mark.parametrize("sign", ["😱", "👍🏽", "❤️", "👨‍👩‍👧", "™", "→", "\U0001fb00"])
@pytest.mark.parametrize("text", ["It hit a tree{}", "It hit a{}tree", "It hit a tree{0}{0}"])
def test_a_sign_takes_no_word_with_it(reader, text, sign):
    assert ids_of(reader, text.format(sign)) == ids_of(reader, "It hit a tree")


def test_an_unknown_letter_takes_no_word_with_it_and_still_counts_as_unknown(reader):
    assert ids_of(reader, "It hit a treeꙮ") == ids_of(reader, "It hit a tree ꙮ") != ids_of(reader, "It hit a tree")


@pytest.mark.parametrize("end", ["-\n", "-\r\n", "- \n  ", "\xad\n", "\xad", "-<br>", "-_x000D_\n", "-\\r\\n", "‐\n"])
def test_a_word_that_a_line_end_broke_is_whole(reader, end):
    assert reader.normalise(f"It hit the guard{end}rail, and TIP{end}PED.") == "It hit the guardrail, and TIPPED."


def test_a_hyphen_of_its_own_stays_at_a_line_end(reader):
    assert reader.normalise("They met head-\non, on I-\n95 -\nat night") == "They met head-on, on I- 95 - at night"


RTF = r"{\rtf1\ansi\ansicpg1252\deff0{\fonttbl{\f0\fnil\fcharset0 Calibri;}}{\colortbl ;\red0\green0\blue0;}\f0 %s}"


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        (RTF % r"It hit a \b tree\b0 .\par It \{rolled\}.", "It hit a tree. It {rolled}."),
        (RTF % r"The caf\'e9\rquote s tree\u-10179?\u-8655?", "The café's tree"),
        (f"{RTF % 'It hit a tree.'} Then {RTF % 'it rolled.'}", "It hit a tree. Then it rolled."),
        ((RTF % "It hit a tree and rolled")[:-4], "It hit a tree and rol"),
        (r"{\rtf1{\fonttbl" + r"\f1\fcharset0" * 5000 + "}It rolled.}", "It rolled."),
    ],
    ids=["formatted", "escaped", "joined", "cut short", "damaged fonts"],
)
def test_rich_text_is_read_as_its_plain_text(reader, text, plain):
    assert reader.normalise(text) == plain


def test_rich_text_that_is_empty_or_broken_gets_no_score(reader):
    assert reader.read([RTF % r"\par", RTF % r"It rolled \u99999999?"]).status.tolist() == [
        Status.EMPTY,
        Status.UNREADABLE,
    ]


def test_a_placeholder_is_known_as_any_text_is(encoder):
    reader = TextReader((encoder / "tokenizer.json").read_text(), Text(placeholders=("Ask counsel.", "--")))
    assert [reader.is_placeholder(text) for text in ("ASK COUNSEL", "--", "??")] == [True, True, False]
