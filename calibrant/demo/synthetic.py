"""Made-up crash reports. Their writers leave things out and get things wrong, so no model can be sure."""

import random
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa

from calibrant_models.schema import Columns, Schema, Variable

SCHEMA = Schema(
    columns=Columns(time="time", keep=("site",)),
    variables={
        "rollover": Variable(kind="binary", description="A vehicle rolled over."),
        "speeding": Variable(kind="binary", description="A driver was too fast for the conditions."),
        "icy_road": Variable(kind="binary", description="The road was icy."),
        "collision": Variable(kind="choice", classes=("single_vehicle", "rear_end", "angle", "head_on")),
        "injury": Variable(kind="ordinal", classes=("uninjured", "minor", "serious")),
    },
)
VEHICLES = ("V1", "Vehicle 1", "The sedan", "A pickup", "The van", "An SUV", "Unit one")
OTHERS = ("V2", "a parked van", "a hatchback", "the second vehicle", "a delivery truck", "a bus")
ROADS = ("a rural two-lane road", "the interstate", "a divided highway", "a residential street", "an exit ramp")
IMPACTS = {
    "single_vehicle": ("It left the road and struck a tree.", "It ran into a ditch.", "It hit the guardrail."),
    "rear_end": ("It ran into the back of {other}.", "Traffic slowed, and its front met the rear of {other}."),
    "angle": ("It entered the junction and hit the side of {other}.", "While turning it was struck by {other}."),
    "head_on": ("It crossed the centre line and met {other} head on.", "It drifted into the path of {other}."),
}
VAGUE_IMPACTS = ("It then crashed.", "A collision followed.", "Contact was made; accounts differ.")
CLUES = {
    "speeding": ("Witnesses said it was going very fast.", "It left long skid marks.", "The driver was running late."),
    "icy_road": ("The surface was icy.", "It began to slide on a frozen bridge.", "It was a cold, frosty morning."),
    "rollover": (
        "It rolled over.",
        "It came to rest on its roof.",
        "It tipped onto its side.",
        "The roof was damaged.",
    ),
}
INJURIES = (
    ("Nobody was hurt.", "The driver walked away."),
    ("The driver had cuts and bruises.", "One person was checked at the scene."),
    ("The driver was flown to hospital.", "An occupant was trapped and badly hurt."),
)
ASIDES = (
    "It was daylight.",
    "The vehicle was towed.",
    "Police attended.",
    "Traffic was light.",
    "The airbags deployed.",
)


def synthetic_reports(rows: int, seed: int, *, winter: bool = False) -> pa.Table:
    """In winter there is black ice, which nobody sees: the reports read the same, and the truth has moved."""
    rng, start = random.Random(seed), datetime(2025, 12 if winter else 9, 1, tzinfo=UTC)
    return pa.Table.from_pylist(
        [
            {
                "id": f"{seed}-{row:06d}",
                "time": start + timedelta(days=90 * row / rows),
                "site": rng.randint(1, 5),
                **_crash(rng, winter),
            }
            for row in range(rows)
        ]
    )


def miscoded(reports: pa.Table, seed: int) -> pa.Table:
    """With the slips that real coders make, without which a plain report's collision would be a certainty."""
    rng = random.Random(seed)
    codes = [rng.choice(list(IMPACTS)) if rng.random() < 0.08 else code for code in reports["collision"].to_pylist()]
    return reports.set_column(reports.column_names.index("collision"), "collision", pa.array(codes))


def _crash(rng: random.Random, winter: bool) -> dict[str, Any]:
    speeding, icy = rng.random() < 0.25, rng.random() < 0.12
    [collision] = rng.choices(list(IMPACTS), [3 + 3 * speeding + 3 * icy, 3, 3, 1])
    rollover = rng.random() < 0.04 + 0.3 * (collision == "single_vehicle") + 0.1 * speeding
    severity = rng.gauss(0, 1) + 0.6 * speeding + 0.8 * rollover + (collision == "head_on")
    injury, facts = (severity > 0.2) + (severity > 1.5), {"speeding": speeding, "icy_road": icy, "rollover": rollover}
    clues = {
        name: rng.choice(CLUES[name]) if rng.random() < (0.7 if true else 0.04) else "" for name, true in facts.items()
    }
    sentences = [
        f"{rng.choice(VEHICLES)} was heading {rng.choice(('north', 'south', 'east', 'west'))} on {rng.choice(ROADS)}.",
        clues["speeding"],
        clues["icy_road"],
        rng.choice(IMPACTS[collision] if rng.random() < 0.85 else VAGUE_IMPACTS).format(other=rng.choice(OTHERS)),
        clues["rollover"],
        rng.choice(INJURIES[injury if rng.random() < 0.85 else rng.randrange(3)]) if rng.random() < 0.5 else "",
        *rng.sample(ASIDES, rng.randrange(3)),
    ]
    words = [word for word in " ".join(sentences).split() if rng.random() > 0.02]
    text = " ".join(word[:-2] + word[-1] if len(word) > 4 and rng.random() < 0.03 else word for word in words)
    facts["icy_road"] = icy or (winter and rng.random() < 0.25)
    return {"text": text, **facts, "collision": collision, "injury": SCHEMA.variables["injury"].classes[injury]}
