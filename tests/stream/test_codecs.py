import orjson
import pyarrow as pa
import pytest

from calibrant.demo.synthetic import synthetic_reports
from calibrant_stream.codecs.arrow import json_rows


@pytest.mark.parametrize("rows", [slice(0), slice(1), slice(1, 2), slice(None)])
def test_json_rows_are_what_orjson_makes_of_each_row(model, rows):
    given = synthetic_reports(20, 0).to_pylist()
    given[1] |= {"text": "", "site": None, "time": None, "id": 'a,"b"\\ 転倒\n'}
    table = model.score(given, raw=True).append_column('odd, "name"', pa.array([1e-300, None, 1.0, 1e22] * 5))
    table = pa.concat_tables([table[:7], table[7:]])[rows]
    assert json_rows(table) == [orjson.dumps(row, option=orjson.OPT_UTC_Z) for row in table.to_pylist()]
