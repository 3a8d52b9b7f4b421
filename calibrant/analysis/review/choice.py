"""The reports to choose from, and which to label: by a bundle's scores or, before there is one, the schema's words."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Bools, Floats, Ints
from calibrant_models.encoders.encoder import Backend, embed
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.network import Encoded
from calibrant_models.progress import Progress
from calibrant_models.reports.labelled import current_rows
from calibrant_models.reports.reports import ReportTable
from calibrant_models.schema import Schema

SHORTLIST = 4  # candidates for each report that a criterion will get
RARE = 0.1  # a class with less than this share of the reports


@dataclass(frozen=True)
class Pool:
    """Of each report, only what choosing needs: half a million of them take about 500 MB."""

    embeddings: Floats
    logits: Floats
    keyword_hits: Bools
    open: Bools  # gets a score, is the current version of its report, and is not labelled yet
    first: Bools  # of the open reports with its text


def read_pool(
    schema: Schema,
    table: ReportTable,
    reader: TextReader,
    encode: Callable[[Sequence[str | None]], Encoded],
    seen: set[str],
    progress: Progress,
) -> Pool:
    patterns = [_keyword_pattern(variable.keywords) for variable in schema.variables.values()]
    total, done = sum(len(reports.texts) for reports in table), 0
    pool = Pool(
        np.zeros((total, encode([]).embeddings.shape[1]), np.float16),
        np.zeros((total, schema.width), np.float32),
        np.zeros((total, len(patterns)), bool),
        np.zeros(total, bool),
        np.zeros(total, bool),
    )
    ids, digests = np.zeros(total, np.int64), np.zeros(total, np.int64)
    versions, placeholders = np.zeros(total), np.zeros(total, bool)
    for reports in table:
        encoded, texts = encode(reports.texts), list(map(reader.normalise, reports.texts))
        rows = slice(done, done + len(texts))
        pool.embeddings[rows], pool.logits[rows] = encoded.embeddings, encoded.logits
        pool.open[rows] = encoded.ok & [text not in seen for text in texts]
        pool.keyword_hits[rows] = [[bool(p and p.search(text)) for p in patterns] for text in texts]
        ids[rows], digests[rows] = list(map(hash, reports.unique_ids)), list(map(hash, texts))
        versions[rows], placeholders[rows] = reports.versions, encoded.placeholders
        done += len(texts)
        progress("Encoding", done, total)
    pool.open[current_rows(ids.tolist(), versions, placeholders) != np.arange(total)] = False
    open_rows = np.flatnonzero(pool.open)
    pool.first[open_rows[np.unique(digests[open_rows], return_index=True)[1]]] = True
    return pool


def _keyword_pattern(keywords: Sequence[str]) -> re.Pattern[str] | None:
    """A keyword matches from the start of a Latin word, so "ice" finds "iced" and not "police"."""
    starts = [("(?<![a-z])" if word.isascii() else "") + re.escape(word) for word in keywords if word.strip()]
    return re.compile("|".join(starts), re.IGNORECASE) if starts else None


@dataclass(frozen=True)
class Criterion:
    """A reason to label reports, and how well each report serves it."""

    reason: str
    merit: Floats


def criteria_from_scores(name: str, p: Floats) -> list[Criterion]:
    """The reports of which the model is least sure and, for rare classes, those likely to be examples."""
    if p.shape[1] == 1:
        # A rare variable's informative reports are its likeliest ones, which may all be below 0.5.
        reason = f"may be rare {name}" if p.mean() < RARE else f"uncertain {name}"
        return [Criterion(reason, -abs(p[:, 0] - 0.5))]
    top_two = np.partition(p, -2, axis=1)[:, -2:]
    criteria = [Criterion(f"uncertain {name}", top_two[:, 0] - top_two[:, 1])]
    if len(rare := np.flatnonzero(p.mean(axis=0) < RARE / 2)):
        lift = p[:, rare] * (1 - p[:, rare]) / np.sqrt(p[:, rare].mean(axis=0))
        criteria.append(Criterion(f"may be a rare class of {name}", lift.max(axis=1)))
    return criteria


def criteria_from_descriptions(schema: Schema, pool: Pool, reader: TextReader, encoder: Backend) -> Iterator[Criterion]:
    for hits, (name, variable) in zip(pool.keyword_hits.T, schema.variables.items(), strict=True):
        for topic in variable.classes or [variable.description or name]:
            [query] = embed(encoder, reader.read([topic.replace("_", " ")]).ids)
            blocks = (block.astype(np.float32) for block in np.array_split(pool.embeddings, len(hits) // 8192 + 1))
            likeness = np.concatenate([b @ query / np.maximum(np.linalg.norm(b, axis=1), 1e-9) for b in blocks])
            reason = f"may be {name}" if variable.binary else f"may be {name}: {topic}"
            yield Criterion(reason, likeness / (float(np.linalg.norm(query)) or 1.0) + hits)


def choose(criteria: list[Criterion], embeddings: Floats, candidates: Ints, budget: int) -> dict[int, str]:
    """Rows with their reasons: for each criterion in turn, one that serves it and is unlike those already taken."""
    budget = min(budget, len(candidates))
    ranked = [candidates[np.argsort(-criterion.merit[candidates], kind="stable")] for criterion in criteria]
    centre = embeddings[candidates[:: len(candidates) // 5000 + 1]].mean(axis=0, dtype=np.float32) if budget else 0
    reach = SHORTLIST * (budget // len(criteria) + 1)
    chosen: dict[int, str] = {}
    while len(chosen) < budget:
        pool = np.unique(np.concatenate([rows[:reach] for rows in ranked]))
        unit = embeddings[pool] - centre
        unit /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-9)
        taken = np.isin(pool, list(chosen))
        likeness = (unit @ unit[taken].T).max(axis=1, initial=0)
        shortlists = [np.searchsorted(pool, rows[:reach]) for rows in ranked]
        while len(chosen) < budget:
            turn = len(chosen) % len(criteria)
            shortlist = shortlists[turn]
            if taken[shortlist].all():  # the other criteria have had them
                break
            # A report's place on the shortlist is traded against its likeness to any that is already taken.
            cost = np.where(taken[shortlist], np.inf, np.linspace(0, 1, len(shortlist)) + likeness[shortlist])
            best = shortlist[cost.argmin()]
            chosen[int(pool[best])], taken[best] = criteria[turn].reason, True
            likeness = np.maximum(likeness, unit @ unit[best])
        reach *= 2
    return chosen
