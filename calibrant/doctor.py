"""Checking this machine: each backend against a bundle's probes, and each role's access to Kafka."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from calibrant.extras import install_advice
from calibrant_models.bundle import Bundle, load_bundle
from calibrant_models.encoders.bert.weights import load_pretrained
from calibrant_models.encoders.encoder import Backend, BackendUnavailable, embed
from calibrant_models.encoders.runtimes.choice import CONCRETE, open_backend
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.errors import UserError
from calibrant_models.probes import SENTENCES, check_probes, make_probes
from calibrant_models.schema import DEFAULT_ENCODER, Text
from calibrant_stream.config import ROLES, Kafka, Role, read_config

TIME_FOR_S = 1.0
EMBEDDING_TOLERANCE = 0.05  # of the norm; used without a bundle, when there are no probabilities to compare


@dataclass(frozen=True)
class Check:
    subject: str
    result: Literal["ok", "failed", "unavailable"]
    detail: str


def examine(bundle: Path | None, config_path: Path | None) -> list[Check]:
    config = read_config(config_path) if config_path else None
    path = bundle or (config.bundle if config else None)
    return [*_backends(load_bundle(path) if path else None), *(asyncio.run(_kafka(config.kafka)) if config else ())]


def _backends(bundle: Bundle | None) -> Iterator[Check]:
    weights, text = (bundle.encoder, bundle.schema.text) if bundle else (load_pretrained(DEFAULT_ENCODER), Text())
    reader, probes = TextReader(weights.tokenizer_json, text), bundle.probes if bundle else make_probes(weights, text)
    for name in CONCRETE:
        try:
            with install_advice():
                backend = open_backend(name, weights)
        except UserError as error:
            yield Check(name, "unavailable", str(error))
            continue
        try:
            if bundle:
                error_text = f"probabilities within {check_probes(bundle, reader, backend):.1e}"
            else:
                found = embed(backend, reader.read(probes.texts).ids)
                miss = float(np.linalg.norm(found - probes.embeddings) / np.linalg.norm(probes.embeddings))
                error_text = f"embeddings within {miss:.1e}"
                if miss > EMBEDDING_TOLERANCE:
                    raise UserError(f"Its embeddings are {miss:.0%} off.")
            yield Check(name, "ok", f"{backend.name}: {error_text} of the probes; {_speed(reader, backend)}")
        except BackendUnavailable as error:
            yield Check(name, "unavailable", f"{error}.")
        except (UserError, RuntimeError, FloatingPointError) as error:
            yield Check(name, "failed", str(error))


def _speed(reader: TextReader, backend: Backend) -> str:
    """Tokenizing included, on texts about as long as a crash summary."""
    rng, rows = np.random.default_rng(0), backend.limits.tokens // 8
    texts = [" ".join(rng.choice(SENTENCES, rng.integers(3, 9))) for _ in range(rows)]
    ids = reader.read(texts).ids
    embed(backend, ids)
    began, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < TIME_FOR_S:
        done += len(embed(backend, reader.read(texts).ids))
    return f"{done / elapsed:,.0f} texts/s at {np.mean([len(row) for row in ids]):.0f} tokens"


async def _kafka(kafka: Kafka) -> list[Check]:
    from calibrant_stream.kafka.access import check_access  # a bare GPU machine may lack Kafka's libraries
    from calibrant_stream.kafka.clients import TRANSIENT_ERRORS

    async def check(role: Role) -> Check:
        try:
            return Check(f"Kafka, as the {role}", "ok", await check_access(kafka, role))
        except (UserError, *TRANSIENT_ERRORS) as error:
            return Check(f"Kafka, as the {role}", "failed", str(error) or repr(error))

    return await asyncio.gather(*map(check, ROLES))
