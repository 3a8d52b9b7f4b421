"""A schema registry, and records in Confluent's framing: a zero byte, a schema's id, and Avro, JSON or Protobuf."""

import base64
import io
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import orjson
import pyarrow as pa
from confluent_kafka.schema_registry import (
    Schema,
    SchemaRegistryClient,
    SchemaRegistryError,
    protobuf,  # noqa: F401  importing it loads the well-known types
)
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from calibrant_models.errors import UserError
from calibrant_models.reports.cells import BadCell
from calibrant_stream.codecs.avro import avro_reader, avro_schema
from calibrant_stream.codecs.records import FRAME_BYTES, Fields, RegistryUnavailable, parse_object
from calibrant_stream.config import Kafka

Reader = Callable[[bytes], Any]
REQUEST_WITHIN_S = 5
NO_SUCH_SCHEMA = 40403
MOST_ID = 2**31 - 1


class NoSuchSchema(LookupError):
    """The registry is well, and has none of that id."""


class Registry:
    def __init__(self, kafka: Kafka) -> None:
        self._url, self._subject = kafka.schema_registry, f"{kafka.topic('calibrated')}-value"
        settings: dict[str, Any] = {"url": self._url, "timeout": REQUEST_WITHIN_S, "max.retries": 0}
        if login := kafka.schema_registry_login:
            settings["basic.auth.user.info"] = login.get_secret_value()
        if kafka.schema_registry_ca_file:
            settings["ssl.ca.location"] = str(kafka.schema_registry_ca_file)
        try:
            # Only Protobuf is asked for serialized, which older registries answer with an error for other types.
            # A client remembers a schema in the form that it first got, so there is one for each form.
            self._client, self._serialized = SchemaRegistryClient(dict(settings)), SchemaRegistryClient(settings)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot use the schema registry {self._url}: {error}.") from None
        self._readers: dict[bytes, Reader] = {}
        self._frames: dict[pa.Schema, bytes] = {}

    def unknown(self, values: Iterable[bytes]) -> set[bytes]:
        """The frames whose schemas must be fetched before these values are read."""
        return {value[:FRAME_BYTES] for value in values} - self._readers.keys()

    def fetch(self, frames: Iterable[bytes]) -> None:
        for frame in frames:
            try:
                self._readers[frame] = self._reader(int.from_bytes(frame))
            except NoSuchSchema:  # it may yet be registered
                continue
            except (RegistryUnavailable, UserError):
                raise
            except Exception as error:  # parsers raise all kinds, and waiting would not help
                self._readers[frame] = partial(_refuse, f"{type(error).__name__}: {error}")

    def read(self, value: bytes) -> Fields:
        if not isinstance(fields := self.read_value(value), dict):
            id_ = int.from_bytes(value[:FRAME_BYTES])
            raise BadCell(f"schema {id_} describes a single value, not a record with fields")
        return fields

    def read_value(self, value: bytes) -> Any:
        id_ = int.from_bytes(value[:FRAME_BYTES])
        if not (reader := self._readers.get(value[:FRAME_BYTES])):
            raise BadCell(f"the record names schema {id_}, which [kafka] schema_registry does not have")
        try:
            return reader(value)
        except BadCell:
            raise
        except Exception as error:  # decoders raise all kinds on damaged bytes, and may quote them
            raise BadCell(f"the record does not fit its schema, {id_} ({type(error).__name__})") from None

    def is_avro(self, value: bytes) -> bool:
        """Of one that has been read. The client remembers its schema."""
        return self._client.get_schema(int.from_bytes(value[:FRAME_BYTES])).schema_type not in ("JSON", "PROTOBUF")

    def frame(self, columns: pa.Schema) -> bytes:
        """For calibrated records with these columns. Their schema is registered on first use."""
        if columns not in self._frames:
            with self._asking():
                schema = Schema(orjson.dumps(avro_schema(columns)).decode(), "AVRO")
                self._frames[columns] = self._client.register_schema(self._subject, schema).to_bytes(FRAME_BYTES)
        return self._frames[columns]

    def _reader(self, id_: int) -> Reader:
        if id_ > MOST_ID:
            raise NoSuchSchema
        with self._asking():
            schema = self._client.get_schema(id_)
        if schema.schema_type == "JSON":
            return lambda value: parse_object(value[FRAME_BYTES:])
        if schema.schema_type == "PROTOBUF":
            with self._asking():
                schema = self._serialized.get_schema(id_, fmt="serialized")
            return partial(
                _read_protobuf, self._protobuf_file(descriptor_pool.DescriptorPool(), f"{id_}.proto", schema)
            )
        read = avro_reader(list(dict.fromkeys(self._with_references(schema))))
        return lambda value: read(value[FRAME_BYTES:])

    def _referred(self, reference: Any, form: str | None = None) -> Schema:
        with self._asking():
            client = self._serialized if form else self._client
            return client.get_version(reference.subject, reference.version, True, form).schema

    def _with_references(self, schema: Schema) -> Iterator[str]:
        for reference in schema.references or ():
            yield from self._with_references(self._referred(reference))
        yield schema.schema_str

    def _protobuf_file(self, pool: descriptor_pool.DescriptorPool, name: str, schema: Schema) -> Any:
        try:
            file = descriptor_pb2.FileDescriptorProto.FromString(
                base64.b64decode(schema.schema_str or "", validate=True)
            )
        except ValueError:
            raise UserError(
                f"The schema registry {self._url} gives Protobuf schemas only as text. "
                "Use one that honours format=serialized, or Avro or JSON Schema."
            ) from None
        references = {each.name: each for each in schema.references or ()}
        for needed in file.dependency:
            if needed in references and not needed.startswith("google/protobuf/"):
                self._protobuf_file(pool, needed, self._referred(references[needed], "serialized"))
            else:
                _add_well_known(pool, descriptor_pool.Default().FindFileByName(needed))
        file.name = name
        return pool.AddSerializedFile(file.SerializeToString())

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except SchemaRegistryError as error:
            if error.error_code == NO_SUCH_SCHEMA:
                raise NoSuchSchema from None
            status = error.http_status_code
            if status >= 500 or status in (408, 429):
                raise RegistryUnavailable(f"the schema registry {self._url} answers with status {status}") from None
            remedy = "Check [kafka] schema_registry, and CALIBRANT_KAFKA__SCHEMA_REGISTRY_LOGIN."
            if status in (409, 422):
                remedy = f"The calibrated schema does not suit the subject {self._subject}: {error.error_message}"
            raise UserError(f"The schema registry {self._url} answers with status {status}. {remedy}") from None
        except Exception as error:  # the client lets its HTTP library's errors through
            advice = ". Set [kafka] schema_registry_ca_file" if _is_untrusted(error) else ""
            raise RegistryUnavailable(
                f"the schema registry {self._url} fails with {type(error).__name__}{advice}"
            ) from None


def _refuse(cause: str, value: bytes) -> None:
    raise BadCell(f"the record's schema, {int.from_bytes(value[:FRAME_BYTES])}, cannot be used ({cause:.200})")


def _is_untrusted(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ssl.SSLCertVerificationError) or _is_untrusted(error.__cause__ or error.__context__)
    )


def _add_well_known(pool: descriptor_pool.DescriptorPool, file: Any) -> None:
    for needed in file.dependencies:
        _add_well_known(pool, needed)
    pool.AddSerializedFile(file.serialized_pb)


def _read_protobuf(file: Any, value: bytes) -> Any:
    """The frame goes on with the message's place in its file."""
    payload = (framing := SchemaId("PROTOBUF")).from_bytes(io.BytesIO(value))
    first, *nested = framing.message_indexes or [0]
    kind = list(file.message_types_by_name.values())[first]
    for at in nested:
        kind = kind.nested_types[at]
    message = message_factory.GetMessageClass(kind).FromString(payload.read())
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True, descriptor_pool=file.pool
    )
