"""Which report a delete or a tombstone names, in the forms that Debezium's and Connect's documents give."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from calibrant_stream.codecs.deletions import Echoes
from calibrant_stream.codecs.formats import Decoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.config import Kafka, Scorer
from tests.support.stand_in import StandIn

KEY_SCHEMA = {"type": "struct", "fields": [{"type": "int32", "field": "id"}]}
OID = "596e275826f08b2730779e1f"


def read(model, records, form="debezium", ids=("id",), **kafka):
    """Each record is a key and a value. Gives the ids that are withdrawn, the reports, and dead letters' reasons."""
    spec = model.card.spec.model_copy(update={"columns": model.card.spec.columns.model_copy(update={"id": ids})})
    keys, values = (
        [json.dumps(x).encode() if isinstance(x, dict) else x for x in each] for each in zip(*records, strict=True)
    )
    entries = [SimpleNamespace(partition=0, key=key, value=value) for key, value in zip(keys, values, strict=True)]
    follows = Echoes().before_tombstones(entries)
    reader = NarrativeReader(model.card.model_copy(update={"spec": spec}), Scorer())
    found, _, reasons = reader.read(
        values, Decoder(Kafka(formats={"narratives": form}, **kafka), "narratives"), keys, follows
    )
    return [found.ids[row] for row in sorted(found.deleted)], found, list(reasons.values())


@pytest.mark.parametrize("form", ["json", "connect", "debezium"])
def test_a_tombstone_withdraws_the_report_that_its_key_names_and_no_other(model, form):
    named = [b"7", b"7.0", b'"7"', {"id": 7}, {"schema": KEY_SCHEMA, "payload": {"id": 7}}, b"Struct{id=7}"]
    named.append({"schema": {"type": "string"}, "payload": "7"})
    others = [None, b"", b"\xff", (7).to_bytes(8), {"row": 7}, b"x" * 2000]
    withdrawn, found, reasons = read(model, [(key, None) for key in named + others], form)
    assert (withdrawn, len(found.ids), reasons) == (["7"] * len(named), len(named), [])
    odd = ["{3F2504E0-4F89}", "a\u00a0b"]
    assert read(model, [(key.encode(), None) for key in odd], form)[0] == odd


def test_an_id_of_several_columns_is_found_in_a_joined_key_and_in_a_keys_fields(model):
    keys = [rb"3|a\|b", {"site": 3, "case": "a|b"}, b"Struct{site=3,case=a|b}", b"3"]
    assert read(model, [(key, None) for key in keys], ids=("site", "case"))[0] == [r"3|a\|b"] * 3
    assert read(model, [(b"7|0", {"op": "d", "before": {"site": 7, "case": 0}})], ids=("site", "case"))[0] == ["7|0"]


def test_a_row_number_in_the_key_is_never_taken_for_the_reports_id(model):
    for key in ({"id": 7}, b"7"):
        whole, bare = ({"op": "d", "before": {"id": 7, "case_no": number}} for number in (99, None))
        assert read(model, [(key, whole), (key, None)], fields={"id": "case_no"})[::2] == (["99"], [])
        withdrawn, _, [reason] = read(model, [(key, bare), (key, None)], fields={"id": "case_no"})
        assert not withdrawn and "REPLICA IDENTITY FULL" in reason
    between = [(b"7", {"op": "d", "before": {"id": 99}}), (b"8", None), (b"7", b'{"schema":null,"payload":null}')]
    assert read(model, between)[0] == ["99", "8"]
    filled_in = {"op": "d", "before": {"id": 7, "case_no": 0}}
    assert not read(model, [({"id": 7}, filled_in)], fields={"id": "case_no"})[0]


def test_a_tombstone_is_known_for_its_deletes_echo_however_much_other_partitions_bring():
    def entry(partition, key, value):
        return SimpleNamespace(partition=partition, key=key, value=value)

    (echoes := Echoes()).before_tombstones([entry(0, b"7", b"a delete")])
    echoes.before_tombstones([entry(1, b"%d" % key, b"a report") for key in range(100, 5000)])
    assert echoes.before_tombstones([entry(0, b"7", None)]) == {0: b"a delete"}


def test_an_update_that_changes_the_id_withdraws_the_old_one_unless_it_is_a_dead_letter(model):
    def update(old, **after):
        return b"1", {"op": "u", "before": old and {"id": old}, "after": {"text": "It rolled."} | after}

    records = [update("a", id="b"), update("c", id="d", time="soon"), update("7.0", id=7), update(None, id="e")]
    withdrawn, found, reasons = read(model, [*records, update("f", id="g")])
    assert (withdrawn, found.ids, len(reasons)) == (["a", "f"], ["a", "b", "7", "e", "f", "g"], 1)
    assert read(model, records[:1], deletes={"narratives": "ignore"})[1].ids == ["b"]


def test_a_zero_in_an_old_id_counts_only_where_the_new_one_has_it_too(model):
    after = {"site": 0, "case": 8, "text": "It rolled."}
    records = [(None, {"op": "u", "before": {"site": 0, "case": case}, "after": after}) for case in (7, 0)]
    assert read(model, records, ids=("site", "case"))[0] == ["0|7"]


def test_an_update_whose_text_is_misnamed_is_a_dead_letter(model):
    _, found, reasons = read(model, [(b"a", {"op": "u", "after": {"id": "a", "body": "It rolled."}})])
    assert (found.ids, reasons) == ([], ["the field 'text' is missing"])


@pytest.mark.parametrize("number", ["sNaN", "Infinity", "1e999999"])
def test_a_decimal_that_is_no_quantity_is_a_dead_letter_only_where_it_is_read(model, number):
    cell = {"$numberDecimal": number}
    records = [(None, {"op": "d", "before": row}) for row in ({"id": "a", "x": cell}, {"id": cell})]
    withdrawn, _, reasons = read(model, records)
    assert (withdrawn, len(reasons)) == (["a"], 1)


@pytest.mark.parametrize("name", ["$oid", "$date", "$numberLong", "value"])
def test_a_deeply_nested_field_that_is_not_read_does_no_harm(model, name):
    nested = f'{{"{name}":' * 1000 + "1" + "}" * 1000
    value = f'{{"op": "c", "after": {{"id": "a", "text": "It rolled.", "x": {nested}}}}}'
    assert read(model, [(b"a", value.encode()), (f'{{"id": "b", "x": {nested}}}'.encode(), None)])[1].ids == ["a", "b"]


@pytest.mark.parametrize("form", ["json", "connect"])
def test_a_flattened_delete_withdraws_its_report_whatever_its_other_fields_hold(model, form):
    row = {"id": "a", "text": "It rolled over.", "time": "soon", "__deleted": "true"}
    withdrawn, found, _ = read(model, [(None, row)], form)
    assert (withdrawn, found.texts) == (["a"], [""])


def test_a_truncation_is_a_dead_letter_unless_deletes_are_ignored(model):
    records = [(None, {"op": op, "source": {}}) for op in "tm"]
    assert ["truncated" in each for each in read(model, records)[2]] == [True]
    assert read(model, [*records, (b"a", None)], deletes={"narratives": "ignore"})[::2] == ([], [])


def test_a_null_in_an_avro_label_is_a_field_left_out_unless_a_database_sent_it():
    optional = [{"name": name, "type": ["null", "boolean"]} for name in ("rollover", "speeding")]
    row = {"type": "record", "name": "Row", "fields": optional}
    event = {
        "type": "record",
        "name": "E",
        "fields": [{"name": "op", "type": "string"}, {"name": "after", "type": row}],
    }
    with StandIn(lambda request: {"schema": json.dumps((row, event)[int(request.path[-1])])}) as registry:
        decoder = Decoder(Kafka(formats={"labels": "registry"}, schema_registry=registry.url), "labels")
        decoder.prepare(values := [b"\0\0\0\0\0" + b"\0\2\1", b"\0\0\0\0\1" + b"\2u\0\2\1"])
        assert list(map(decoder.decode, values)) == [{"speeding": True}, {"rollover": None, "speeding": True}]
    assert len(registry.requests) == 2


def test_a_key_in_avro_is_read_by_its_schema(model):
    schemas = {"1": {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "int"}]}, "2": "string"}
    with StandIn(lambda request: {"schema": json.dumps(schemas[request.path[-1]])}) as registry:
        keys = [b"\0\0\0\0\1\x0e", b"\0\0\0\0\2\x02a"]
        assert read(model, [(key, None) for key in keys], "registry", schema_registry=registry.url)[0] == ["7", "a"]


@pytest.mark.parametrize(
    "time",
    [
        "2024-03-05Z",
        {"$date": 1709596800000},
        {"$date": "2024-03-05T00:00:00Z"},
        {"$date": {"$numberLong": "1709596800000"}},
    ],
)
def test_iso_dates_and_mongodbs_values_and_deletes_are_read(model, time):
    document, source = (
        {"_id": {"$oid": OID}, "text": "It rolled.", "time": time, "site": {"$numberLong": "4"}},
        "mongodb",
    )
    key, event = {"id": json.dumps({"$oid": OID})}, {"source": {"connector": source}}
    records = [(key, event | {"op": "c", "after": json.dumps(document)}), (key, event | {"op": "d", "before": None})]
    withdrawn, found, _ = read(model, records, fields={"id": "_id"})
    assert withdrawn == [OID]
    assert found.fields[:1].to_pylist() == [{"id": OID, "time": datetime(2024, 3, 5, tzinfo=UTC), "site": 4}]
