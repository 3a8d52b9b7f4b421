import numpy as np
import pytest

from calibrant_models.errors import UserError
from calibrant_models.training.parts import Part, duplicate_groups, split


def shares(parts):
    return np.bincount(parts.of_row, minlength=5) / len(parts.of_row)


def everyone(rows):
    return np.ones(rows, bool), np.ones(rows, bool)


@pytest.mark.parametrize(("rows", "expected"), [(20_000, [0.75, 0.05, 0.1, 0.1, 0]), (2000, [0.6, 0.05, 0.25, 0.1, 0])])
def test_small_tables_give_more_to_calibration(rows, expected):
    assert shares(split(np.arange(rows), *everyone(rows), 0)) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("way", ["random", "given", "time"])
def test_no_id_or_text_lies_in_two_parts(seed, way):
    rng = np.random.default_rng(seed)
    ids, texts = (rng.integers(4000, size=1000).astype(str) for _ in range(2))
    how = {
        "random": {},
        "given": {"given": rng.choice([0, 0, 0, 3], 1000)},
        "time": {"times": rng.integers(99, size=1000)},
    }
    parts = split(duplicate_groups(ids, texts), *everyone(1000), seed, **how[way])
    used = parts.of_row != Part.UNUSED
    for keys in (ids, texts):
        assert len(set(zip(keys[used], parts.of_row[used], strict=True))) == len(set(keys[used]))
    assert (shares(parts)[:4] > 0).all() and parts.dropped == (~used).sum()


def test_by_time_the_latest_rows_are_held_out():
    assert (np.diff(split(np.arange(500), *everyone(500), 0, times=np.arange(500)).of_row) >= 0).all()


def test_given_parts_are_kept_and_chosen_rows_only_train():
    given, representative = np.arange(400) % 4, np.arange(400) >= 100
    parts = split(np.arange(400), np.ones(400, bool), representative, 0, given=given)
    assert (parts.of_row == np.where(representative, given, Part.TRAIN)).all()


def test_too_few_rows_are_refused():
    with pytest.raises(UserError, match="12 usable"):
        split(np.arange(12), *everyone(12), 0)


@pytest.mark.parametrize("own", [[0] * 140 + [1] * 20, [0] * 160])
def test_a_student_keeps_the_given_parts_that_its_teacher_held_out(own):
    given, everyone = np.array(own + [2] * 20 + [3] * 20), np.ones(200, bool)
    parts = split(np.arange(200), everyone, everyone, 0, given=given, taught=given < 2)
    assert parts.rows(Part.CALIBRATION, Part.TEST).tolist() == list(range(160, 200)) and len(
        parts.rows(Part.VALIDATION)
    )
