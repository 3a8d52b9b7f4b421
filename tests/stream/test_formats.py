"""Records that other people's libraries wrote, and a real schema registry."""

import io
import json
import re
import subprocess
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from calibrant.demo.synthetic import SCHEMA
from calibrant_models.errors import UserError
from calibrant_stream.codecs.avro import avro_rows, read_avro
from calibrant_stream.codecs.formats import Decoder, Encoder
from calibrant_stream.codecs.narratives import NarrativeReader
from calibrant_stream.codecs.records import RegistryUnavailable
from calibrant_stream.config import Kafka, Scorer
from calibrant_stream.local.broker import java_command
from tests.support.faults import paused
from tests.support.programs import apicurio, program
from tests.support.rig import labels, narrative, reports
from tests.support.stand_in import StandIn

P = "rollover_calibrated_prob"
GOOD = {"id": "a", "text": "V1 left the road and rolled over."}
PROTO = """name: "report.proto" package: "acme" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type { name: "Unused" }
message_type { name: "Report"
  field { name: "id" number: 1 type: TYPE_STRING } field { name: "site" number: 2 type: TYPE_INT64 }
  field { name: "time" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  field { name: "body" number: 4 type: TYPE_MESSAGE type_name: ".acme.Report.Body" }
  nested_type { name: "Body" field { name: "story" number: 1 type: TYPE_STRING } } }"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with apicurio(tmp_path_factory.mktemp("registry")) as started:
        yield started


def avro(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": kind} for n, kind in fields.items()]}


def read(model, values, **kafka):
    (decoder := Decoder(Kafka(**kafka), "narratives")).prepare(values)
    return NarrativeReader(model.card, Scorer()).read(values, decoder)


def connect(mode, lines):
    command = [program("java", source="Debian's default-jdk-headless"), *java_command("connect-json")[1:]]
    source = Path(__file__).with_name("ConnectRecords.java")
    return subprocess.check_output([*command, source, mode], input=b"\n".join(lines)).splitlines()


def test_avro_json_schema_and_protobuf_give_a_files_scores_through_an_outage(rig, registry, model):
    (process, url), sent = registry, reports(80)
    formats = dict.fromkeys(("narratives", "labels", "calibrated"), "registry")
    rig.configure(kafka={"schema_registry": url, "formats": formats, "fields": {"text": "body.story"}})
    client, body = SchemaRegistryClient({"url": url}), avro("Body", story="string")
    micros, plain = {"type": "long", "logicalType": "timestamp-micros"}, {"subject.name.strategy.type": "TOPIC"}
    file = descriptor_pool.Default().AddSerializedFile(
        text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()).SerializeToString()
    )
    message = message_factory.GetMessageClass(file.message_types_by_name["Report"])
    writers = [
        (
            AvroSerializer(
                client, json.dumps(avro("Report", id="string", time=micros, site="int", body=body)), conf=plain
            ),
            dict,
        ),
        (
            AvroSerializer(
                client,
                json.dumps(avro("Report", body=body, new=["null", "int"], site="long", id="string", time=micros)),
                conf=plain,
            ),
            dict,
        ),
        (
            JSONSerializer(
                json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", "title": "Report", "type": "object"}),
                client,
                conf=plain,
            ),
            lambda row: row | {"time": str(row["time"])},
        ),
        (ProtobufSerializer(message, client, conf=plain), lambda row: message(**row)),
    ]
    values = []
    for at, report in enumerate(sent):
        writer, shaped = writers[kind := at // 20]
        row = {name: report[name] for name in ("id", "time", "site")} | {"body": {"story": report["text"]}}
        values.append(writer(shaped(row), SerializationContext(f"in{max(kind, 1)}", MessageField.VALUE)))
    kinds = {name: "boolean" if each.binary else "string" for name, each in SCHEMA.variables.items()}
    label_writer = AvroSerializer(client, json.dumps(avro("Labels", id="string", **kinds)), conf=plain)
    rig.start_all()
    rig.send("narratives", values[:20])
    rig.send(
        "labels", [label_writer(labels(each), SerializationContext("labels", MessageField.VALUE)) for each in sent]
    )
    rig.wait(lambda: rig.count("records") == 20)
    with paused(process):
        rig.send("narratives", values[20:])
        rig.wait(lambda: "schema registry" in rig.get(rig.running("scorer")[0], "/readyz")[1])
    rig.assert_exactly_once(sent)
    assert rig.read("dead_letters") == []
    expected, reader = model.score(pa.Table.from_pylist(sent)).to_pylist(), AvroDeserializer(client)
    for rows in ([reader(each.value()) for each in rig.read("calibrated")], rig.parquet().to_pylist()):
        for row, wanted in zip(sorted(rows, key=lambda row: row["id"]), expected, strict=True):
            assert (row["id"], row["time"], row["site"]) == (wanted["id"], wanted["time"], wanted["site"])
            for name in (P, "collision_calibrated_prob"):
                assert row[name] == pytest.approx(wanted[name], abs=0.02)
    damaged = [values[0][:-9], values[70][:20], b"\0\0\1\0\0rest", b"\0\xff\xff\xff\xffrest"]
    reasons = read(model, damaged, schema_registry=url, formats=formats)[2]
    assert ["does not fit its schema" in reasons[at] for at in (0, 1)] == [True, True] and all(
        "does not have" in reasons[at] for at in (2, 3)
    )


@pytest.mark.parametrize(("status", "error"), [(503, RegistryUnavailable), (401, UserError), (404, UserError)])
def test_no_answer_of_a_registry_but_an_unknown_schema_blames_the_record(model, status, error):
    with StandIn(lambda _: (status, {})) as server, pytest.raises(error, match=f"status {status}"):
        settings = {"schema_registry": server.url, "schema_registry_login": "me:secret"}
        read(model, [b"\0\0\0\0\1x"], formats={"narratives": "registry"}, **settings)
    assert server.requests[0].headers["Authorization"] == "Basic bWU6c2VjcmV0"


def test_a_field_that_is_not_read_spoils_no_record_and_a_broken_schema_is_not_waited_for(model):
    day = {"type": "int", "connect.name": "io.debezium.time.Date"}
    wide = {"type": "bytes", "logicalType": "decimal", "precision": 64, "scale": 127}
    place = avro("Place", site={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 1})
    schema = avro(
        "Row",
        id="string",
        text="string",
        time=day,
        until={"type": "long", "logicalType": "timestamp-millis"},
        cost=wide,
        place="Place",
    )
    plain = avro(
        "Row", id="string", text="string", time="int", until="long", cost="bytes", place=avro("Place", site="bytes")
    )
    fastavro.schemaless_writer(
        body := io.BytesIO(),
        plain,
        GOOD | {"time": 2000, "until": 2**63 - 1, "cost": b"\1", "place": {"site": b"\x1e"}},
    )
    answers = {
        "/schemas/ids/1": {
            "schema": json.dumps(schema),
            "references": [{"name": "Place", "subject": "p", "version": 1}],
        },
        "/subjects/p/versions/1": {"schema": json.dumps(place), "id": 3, "subject": "p", "version": 1},
        "/schemas/ids/2": {"schema": '{"type": "nonsense"}'},
    }
    with StandIn(lambda request: answers[request.path.split("?")[0]]) as server:
        values = [b"\0\0\0\0%c%b" % (id_, body.getvalue()) for id_ in (1, 2)]
        found, _, reasons = read(
            model, values, formats={"narratives": "registry"}, schema_registry=server.url, fields={"site": "place.site"}
        )
    assert found.fields.to_pylist() == [{"id": "a", "time": datetime(1975, 6, 24, tzinfo=UTC), "site": 3}]
    assert "schema, 2, cannot be used" in reasons[1]


@pytest.mark.parametrize("count", [18_687, 1_614_556_800_000, 1_614_556_800_000_000, 1_614_556_800 * 10**9])
def test_a_connectors_times_are_not_read_in_the_training_files_format(model, count):
    columns = model.card.spec.columns.model_copy(update={"time_format": "excel"})
    card = model.card.model_copy(update={"spec": model.card.spec.model_copy(update={"columns": columns})})
    value, decoder = (
        json.dumps(GOOD | {"time": count}).encode(),
        Decoder(Kafka(formats={"narratives": "connect"}), "narratives"),
    )
    assert NarrativeReader(card, Scorer()).read([value], decoder)[0].fields["time"][0].as_py() == datetime(
        2021, 3, 1, tzinfo=UTC
    )


def test_names_that_avro_forbids_come_back_whole():
    table = pa.table({"事故の型_calibrated_prob": [{"転倒 (滑り)": 0.5}, None], "2nd site": [1, None]})
    assert read_avro(avro_rows(table, b""), table.schema) == table


def test_connects_own_converter_gives_the_same_reports_with_and_without_schemas(model):
    sent = [each | {"time": datetime(2021, 3, 1 + at, tzinfo=UTC)} for at, each in enumerate(reports(3))]
    lines = [f"{r['id']}\t{r['text']}\t{r['site']}\t{r['time'].timestamp() / 86_400:.0f}".encode() for r in sent]
    values = defaultdict(list)
    for kind, value in (line.split(b" ", 1) for line in connect("write", lines)):
        values[kind.decode()].append(value)
    for kind in ("connect", "debezium"):
        found, _, reasons = read(
            model, values[kind] + values["delete"] * (kind == "debezium"), formats={"narratives": kind}
        )
        assert not reasons and [found.ids[row] for row in sorted(found.deleted)] == [
            r["id"] for r in sent for _ in range(4 * (kind == "debezium"))
        ]
        found = found.take(range(12))
        assert found.texts == [r["text"] for r in sent for _ in range(4)]
        assert found.fields.to_pylist() == [{n: r[n] for n in ("id", "time", "site")} for r in sent for _ in range(4)]
    scored = model.score([GOOD])
    [angle] = connect("read", Encoder(Kafka(formats={"calibrated": "connect"})).encode(scored))
    assert float(angle) == scored["collision_calibrated_prob"][0]["angle"].as_py()


@pytest.mark.parametrize(
    ("configured", "value", "reason"),
    [
        ("json", b"\0\0\0\0\7avro", "registry's framing.*set it to 'registry'"),
        ("json", {"schema": None, "payload": GOOD}, r"Connect envelope, and \[kafka.formats\] narratives is 'json'"),
        ("json", {"op": "c", "after": GOOD}, "set it to 'debezium'"),
        ("connect", {"schema": {}, "payload": {"op": "d", "before": GOOD}}, "set it to 'debezium'"),
        ("debezium", GOOD, "plain JSON.*set it to 'json'"),
        ("registry", GOOD, "plain JSON.*set it to 'json'"),
        (
            "connect",
            b'{"schema":%b{}%b,"payload":%b%b}'
            % (b'{"type":"array","items":' * 900, b"}" * 900, b"[" * 900, b"]" * 900),
            "too deeply",
        ),
        ("json", {"report": GOOD}, r"path under \[kafka.fields\]"),
        ("connect", GOOD | {"site": "Cig="}, "base64 decimal needs its schema"),
        ("json", GOOD | {"time": 202103010830}, r"\[scorer\] time_format"),
        ("json", GOOD | {"time": "soon"}, r"\[scorer\] time_format"),
        ("json", GOOD | {"id": "2.02103E+11"}, "as a string"),
    ],
    ids=range(12),
)
def test_a_dead_letters_reason_names_the_format_and_the_setting(model, configured, value, reason):
    value = json.dumps(value).encode() if isinstance(value, dict) else value
    [found] = read(model, [value], formats={"narratives": configured}, schema_registry="http://127.0.0.1:1")[2].values()
    assert re.search(reason, found) and not re.search(r"--\w|spreadsheet|\[columns\]", found)


def test_paths_reach_into_lists_and_never_fall_back_on_another_field(model):
    record = {
        "id": "of the event",
        "text": "a title",
        "case": {"id": 7, "notes": [{"body": GOOD["text"]}]},
        "place": None,
    }
    values = [json.dumps(each).encode() for each in (record, record | {"case": {"id": 8}})]
    found, _, reasons = read(model, values, fields={"id": "case.id", "text": "case.notes.0.body", "site": "place.site"})
    assert (found.ids, found.texts) == (["7"], [GOOD["text"]]) and "puts it at case.notes.0.body" in reasons[1]


def test_dead_letters_go_back_once_and_never_over_a_later_amendment(rig, cli):
    sent = reports(20)
    events = [{"op": "c", "after": narrative(each), "id": "one key"} for each in sent]
    scorer = rig.ready(rig.start("scorer"))
    rig.send("narratives", [*events, {"op": "d", "before": GOOD}])
    rig.send(
        "narratives",
        [b" " * 999_000 + b"x" * 2000],
        producer=Producer(rig.client | {"message.max.bytes": 2**21, "compression.type": "gzip"}),
    )
    rig.wait(lambda: len(rig.read("dead_letters")) == 22)
    rig.stop(scorer)
    rig.send("narratives", [events[0] | {"op": "u"} | {"text": "read under either format"}])
    scorer = rig.start("scorer")
    assert re.search("1 were left, as they were cut.*Sent 21 dead", cli("redrive", rig.path).err, re.S)  # too soon
    rig.wait(lambda: len(rig.read("dead_letters")) == 43)
    rig.stop(scorer)
    rig.configure(kafka={"formats": {"narratives": "debezium", "calibrated": "connect"}})
    scorer, _ = rig.start("scorer"), rig.start("sink")
    said = cli("redrive", rig.path).err
    assert "Sent 20 dead" in said and "1 were left, as a later" in said
    assert "Sent 0 dead" in cli("redrive", rig.path).err
    rig.wait(lambda: rig.rows() >= 21 and rig.metric(scorer, 'scorer_records_total{outcome="deleted"}') == 1)
    rig.stop_all()
    assert sorted(rig.parquet()["id"].to_pylist()) == sorted(["a", *(each["id"] for each in sent[1:]), "one key"])
    assert "publish writes flat JSON" in cli("publish", rig.path, "any.csv", status=2).err
