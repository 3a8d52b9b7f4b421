"""Policies: from probabilities to actions, at the user's own costs."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import orjson
from pydantic import Field, RootModel, model_validator

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.decisions import draw, least_cost
from calibrant_models.errors import UserError
from calibrant_models.outcomes import BINARY_CLASSES, both_sides
from calibrant_models.schema import Schema
from calibrant_models.settings import Section, read_settings

log = logging.getLogger(__name__)
WRITTEN = "# Written by calibrant evaluate"
Cost = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Rule(Section):
    false_positive_cost: Cost | None = None
    false_negative_cost: Cost | None = None
    review_cost: Cost | None = None
    min_probability: Share | dict[str, Share] | None = None  # a binary variable's may differ for yes and no
    costs: dict[str, tuple[Cost, ...]] | None = Field(None, min_length=2)
    explore: Share | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        pair = (self.false_positive_cost, self.false_negative_cost)
        paired = pair != (None, None) or self.review_cost is not None
        if paired and (None in pair or not any(pair)):
            raise ValueError("give both false_positive_cost and false_negative_cost, and not both 0")
        ways = paired + (self.min_probability is not None) + (self.costs is not None)
        if ways > 1 or not (ways or self.explore is not None):
            raise ValueError("give one of: the two error costs, min_probability, or a costs table")
        return self

    @property
    def cost_table(self) -> dict[str, tuple[float, ...]]:
        """Each action's cost under each class; empty for a rule without costs."""
        if self.false_positive_cost is None or self.false_negative_cost is None:
            return self.costs or {}
        review = {} if self.review_cost is None else {"review": (self.review_cost,) * 2}
        return {"flag": (self.false_positive_cost, 0.0), "pass": (0.0, self.false_negative_cost), **review}

    @property
    def actions(self) -> tuple[str, ...]:
        return ("accept", "review") if self.min_probability is not None else tuple(self.cost_table)

    def decide(self, p: Floats) -> Ints:
        """Each row's place in `actions`."""
        if (least := self.min_probability) is not None:
            answers = both_sides(p).argmax(axis=1)
            needed = (
                np.array([least.get(side, np.inf) for side in BINARY_CLASSES])[answers]
                if isinstance(least, dict)
                else least
            )
            return np.asarray(both_sides(p).max(axis=1) < needed, np.int64)
        return least_cost(both_sides(p), np.array(list(self.cost_table.values())))

    def shares(self, p: Floats, weights: Floats | None = None) -> Floats:
        """Each action's share of the rows."""
        taken = np.bincount(self.decide(p), weights, len(self.actions))
        return np.asarray(taken / taken.sum())

    def show(self, p: Floats, variable: str, ids: Sequence[str]) -> tuple[Ints, Floats]:
        """The class to show, sampled for the `explore` share of ids, and the chance that it was shown."""
        share, top = self.explore or 0.0, p.argmax(axis=1)
        digests = (hashlib.blake2b(f"{variable}\0{id_}".encode(), digest_size=16).digest() for id_ in ids)
        coin, spin = (np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2).T >> np.uint64(11)) / 2.0**53
        shown = np.where(coin < share, draw(p, np.ascontiguousarray(spin)), top)
        return shown, (1 - share) * (shown == top) + share * p[np.arange(len(p)), shown]


class Policy(RootModel[dict[str, Rule]]):
    @property
    def id(self) -> str:
        return hashlib.sha256(orjson.dumps(sorted(self.model_dump(exclude_none=True).items()))).hexdigest()[:16]


def read_policy(path: Path, schema: Schema, bundle: str | None = None) -> Policy:
    policy = read_settings(path, Policy.model_validate)
    if bundle and (found := re.match(rf"{WRITTEN}.* bundle (\w+)", path.read_text("utf-8-sig"))) and found[1] != bundle:
        log.warning("%s was written for bundle %s. Its precision is not assured with %s.", path, found[1], bundle)
    for name, rule in policy.root.items():
        if (variable := schema.variables.get(name)) is None:
            raise UserError(
                f"{path}: [{name}] is not a variable of the bundle, which has {', '.join(schema.variables)}."
            )
        if rule.false_positive_cost is not None and not variable.binary:
            raise UserError(f"{path}: [{name}] is not binary. Give it min_probability or a costs table.")
        if isinstance(least := rule.min_probability, dict) and not (
            variable.binary and least.keys() <= {*BINARY_CLASSES}
        ):
            raise UserError(f"{path}: {name}.min_probability is one number or, if binary, a table with yes and no.")
        if rule.explore is not None and variable.binary:
            raise UserError(f"{path}: [{name}] is binary, so feedback on any answer is its label. Remove explore.")
        for action, costs in rule.cost_table.items():
            if len(costs) != len(variable.outcomes):
                raise UserError(
                    f"{path}: {name}.costs.{action} = {list(costs)} needs one cost for each of "
                    f"{', '.join(variable.outcomes)}."
                )
    return policy
