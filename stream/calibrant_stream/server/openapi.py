"""The server's OpenAPI description, made from the card of the bundle that it serves."""

from typing import Any

import pyarrow as pa

from calibrant_models.card import Card
from calibrant_models.reports.kept import TIMESTAMP
from calibrant_models.reports.parser import input_names

TYPES = {pa.float64(): "number", pa.int64(): "integer", pa.bool_(): "boolean"}
ERRORS = {
    "400": "The body is not JSON.",
    "401": "The token is missing or wrong.",
    "413": "The body is too large, or has too many reports.",
    "422": "A field cannot be read. `field` names it, and `index` gives its report's place in a list.",
    "503": "The server is overloaded. Try again after Retry-After.",
}


def describe(card: Card, most_reports: int, *, with_token: bool) -> dict[str, Any]:
    columns, records = card.spec.columns, card.columns_with(explain=True)
    fields = {name: _schema(records.field(field).type) for field, name in input_names(columns, card.kept).items()}
    fields |= {name: {"type": ["string", "integer"]} for name in columns.id}
    fields |= {name: {"type": ["string", "null"]} for name in columns.text}
    problem = {"error": {"type": "string"}, "field": {"type": "string"}, "index": {"type": "integer"}}
    schemas = {
        "Report": {"type": "object", "properties": fields, "anyOf": [{"required": [name]} for name in columns.text]},
        "Record": _schema(pa.struct(records)) | {"type": "object", "required": card.columns.names},
        "Error": {"type": "object", "properties": problem, "required": ["error"]},
    }

    def content(name: str, *, or_list: bool = False) -> dict[str, Any]:
        one = {"$ref": f"#/components/schemas/{name}"}
        either = {"oneOf": [one, {"type": "array", "items": one, "maxItems": most_reports}]}
        return {"content": {"application/json": {"schema": either if or_list else one}}}

    explain = {"name": "explain", "in": "query", "description": "Add each variable's evidence."}
    operation = {
        "operationId": "score",
        "summary": "Calibrated probabilities for one report, or for a list of them",
        "parameters": [explain | {"schema": {"type": "boolean", "default": False}}],
        "requestBody": {"required": True, **content("Report", or_list=True)},
        "responses": {"200": {"description": "A record for each report.", **content("Record", or_list=True)}}
        | {status: {"description": meaning, **content("Error")} for status, meaning in ERRORS.items()},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Calibrant", "version": card.key},
        "paths": {"/score": {"post": operation}},
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if with_token else [],
    }


def _schema(kind: pa.DataType) -> dict[str, Any]:
    if pa.types.is_struct(kind):
        return {"type": ["object", "null"], "properties": {each.name: _schema(each.type) for each in kind}}
    return {"type": [TYPES.get(kind, "string"), "null"]} | ({"format": "date-time"} if kind == TIMESTAMP else {})
