"""The rules of the source tree that import-linter cannot state."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [path for top in ("calibrant", "stream", "models", "kernels") for path in (ROOT / top).rglob("*.py")]


def matching(pattern, folder):
    return {path.name for path in (ROOT / folder).rglob("*.py") if re.search(pattern, path.read_text(), re.M)}


def test_no_folder_is_a_hall():
    [(folder, modules)] = Counter(path.parent for path in SOURCES).most_common(1)
    assert modules <= 14, folder


def test_models_reads_no_table_file():
    formats = r"^\s*(from|import) .*pyarrow\b.*\b(parquet|csv|json|feather|dataset|orc|ipc)\b"
    assert matching(formats, "calibrant") and not matching(formats, "models")


def test_one_module_holds_the_monitors_sql():
    assert matching(r"\b(SELECT|INSERT INTO|DELETE FROM)\b", "models") | matching(r"\bSELECT\b", "stream") == {
        "store.py"
    }


def test_tests_never_import_benchmarks():
    assert not matching(r"^\s*(from|import) benchmarks", "tests")
