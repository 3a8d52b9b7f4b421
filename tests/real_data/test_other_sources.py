import json

import pyarrow.parquet as pq
import pytest

from tests.support.tiny import save

pytestmark = pytest.mark.timeout(900)


def test_the_break_in_the_sgo_form_is_caught_within_200_labels(cli, data, tmp_path):
    (tmp_path / "schema.toml").write_text('[variables.hit_from_behind]\nkind = "binary"')
    cli("train", "schema.toml", data / "sgo" / "old-form.parquet", "--frozen", "--out", "bundle")
    cli(
        "drift",
        "bundle",
        save(pq.read_table(data / "sgo" / "new-form.parquet")[:250], tmp_path / "new.csv"),
        "--out",
        "a.jsonl",
    )
    alert = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    assert (alert["variable"], alert["kind"]) == ("hit_from_behind", "calibration") and alert["labels"] <= 200


def test_japanese_reports_and_a_gbk_file_need_no_hand_editing(cli, data, tmp_path):
    whole = pq.read_table(data / "mhlw" / "injuries-ja.parquet")
    cli("init", data / "mhlw" / "injuries-ja.parquet", "--out", "schema.toml")
    cli("train", "schema.toml", save(whole[:1500], tmp_path / "first.xlsx"), "--frozen", "--out", "bundle")
    figures = json.loads(
        cli("evaluate", "bundle", save(whole[-400:], tmp_path / "last.csv"), "--html", "r.html", "--json", "-").out
    )
    assert (
        len(figures["variables"]["事故の型"]["classes"]) == 21 and figures["variables"]["事故の型"]["accuracy"] > 0.45
    )
    assert "おぼれ" in (tmp_path / "r.html").read_text()

    (tmp_path / "gbk.csv").write_text(
        "编号,经过\n007,作業中にはしごから転落し、腰を骨折した。\n008,バイクで配達中、交差点で車と衝突した。\n", "gbk"
    )
    command = ["score", "bundle", "gbk.csv", "--id-column", "编号", "--text-column", "经过", "--out", "out.parquet"]
    assert "--encoding" in cli(*command, status=2).err
    cli(*command, "--encoding", "gbk")
    scored = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (scored["id"], scored["事故の型_answer"]) == (["007", "008"], ["墜落、転落", "交通事故（道路）"])
