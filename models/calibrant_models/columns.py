"""The columns of scored reports, under the same names in Kafka, in files and in Python."""

import re
from collections import Counter

import pyarrow as pa

from calibrant_models.errors import UserError
from calibrant_models.policy import Policy
from calibrant_models.schema import Schema, fold
from calibrant_models.tables.kept import TIMESTAMP
from calibrant_models.tables.reports import Kept, field_schema

CALIBRATED, RAW = "_calibrated_prob", "_prob"
WEIGHT_COLUMN = "weight_column"  # in a scored file that is not Parquet: the name of its sampling weights, if any
WEIGHT_NAME = re.compile(r"weight|wgt|wt$|^w$|expansion|权重|重み")


def may_be_weight(name: str) -> bool:
    return bool(WEIGHT_NAME.search(fold(name)))


def output_columns(schema: Schema, kept: Kept, policy: Policy | None, *, raw: bool) -> pa.Schema:
    number, text = pa.float64(), pa.string()
    fields = [*field_schema(kept), ("bundle", text), *([] if policy is None else [("policy", text)])]
    fields += [("scored_at", TIMESTAMP), ("status", text), ("truncated", pa.bool_())]
    for name, variable in schema.variables.items():
        probability = number if variable.binary else pa.struct([(each, number) for each in variable.classes])
        own = {CALIBRATED: probability} | ({RAW: probability} if raw else {})
        own |= {"_low": number, "_high": number} if variable.binary else {"_answer": text, "_confidence": number}
        if variable.kind == "ordinal":
            own["_expected"] = number
        if policy is not None and (rule := policy.root.get(name)):
            own |= {"_action": text} if rule.actions else {}
            own |= {} if rule.explore is None else {"_shown": text, "_chance": number}
        fields += [(name + suffix, kind) for suffix, kind in own.items()]
    columns = pa.schema(fields)
    [(commonest, times)] = Counter(map(fold, columns.names)).most_common(1)
    if times > 1:
        name = next(name for name in columns.names if fold(name) == commonest)
        raise UserError(f"The output would have two columns named {name!r}. Rename the kept column or the variable.")
    return columns


def column_changes(old: pa.Schema, new: pa.Schema) -> str:
    """In words; empty if there are none."""
    before, after = ({field.name: field.type for field in columns} for columns in (old, new))
    changes = {
        "adds": [name for name in after if name not in before],
        "drops": [name for name in before if name not in after],
        "retypes": [name for name in after if name in before and before[name] != after[name]],
    }
    return "; ".join(f"{verb} {', '.join(names)}" for verb, names in changes.items() if names)
