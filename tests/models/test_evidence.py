import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant_models.encoders.text.sentences import MOST_SENTENCES, sentences
from tests.support import tiny

ROLLED = "V1 was heading north. It ran into the back of a bus. It came to rest on its roof. Police attended."
PLAIN = "V1 was heading north on the interstate. It ran into the back of a bus. Traffic was light."


@pytest.mark.parametrize(
    "parts",
    [
        ["V1 hit a pole on Main St. at 3.5 mph in the rain. ", "It rolled."],
        ["车辆驶出路面。", "司机受伤！", "随后翻车"],
        ["作業中に転倒した。", "右足を骨折した。"],
    ],
)
def test_sentences_are_split_in_english_chinese_and_japanese(parts):
    assert sentences("".join(parts)) == parts


def test_a_huge_text_costs_a_bounded_number_of_scorings():
    assert len(sentences("It rolled. " * 100_000)) <= 2 * MOST_SENTENCES


def test_the_evidence_is_the_sentence_that_says_it_and_null_where_none_does(model):
    texts = [ROLLED, PLAIN, "It rolled over.", None]
    explained = model.explain(texts)
    assert explained["rollover_evidence"].to_pylist() == ["It came to rest on its roof.", None, "It rolled over.", None]
    assert explained["collision_evidence"].to_pylist()[:2] == ["It ran into the back of a bus."] * 2
    plain = model.score(texts).drop_columns("scored_at")
    assert explained.select(plain.column_names) == plain and "rollover_evidence" not in plain.column_names


def test_score_adds_evidence_on_request_as_text_that_aggregate_passes_over(cli, bundle, tmp_path):
    table = tiny.save(pa.table({"id": ["a"], "text": ["=It rolled over."]}), tmp_path / "a.parquet")
    cli("score", bundle, table, "--explain", "--out", "s.csv")
    assert "'=It rolled over." in (tmp_path / "s.csv").read_text()
    cli("aggregate", "s.csv", "--out", "r.parquet")
    assert pq.read_table("r.parquet")["reports"][0].as_py() == 1
