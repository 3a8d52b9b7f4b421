"""Mistakes that the user can put right."""

import importlib.util

EXTRA_MODULES = {
    "train": ("torch", "transformers"),
    "endpoint": ("openai",),
    "tensorrt": ("tensorrt", "cuda"),
    "registry": ("confluent_kafka", "fastavro"),
    "aws": ("boto3", "aws_msk_iam_sasl_signer"),
}

NEEDS_POSIX = "Calibrant needs a system like Linux. On Windows, install it inside WSL."


class UserError(ValueError):
    """Its message gives the value, the place and the remedy, and is shown without a traceback."""


class MissingExtra(UserError):
    def __init__(self, extra: str, purpose: str) -> None:
        super().__init__(f"{purpose} needs the '{extra}' extra.")
        self.extra = extra


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """`modules` are those of the extra's that are needed, if not all."""
    if not all(map(importlib.util.find_spec, modules or EXTRA_MODULES[extra])):
        raise MissingExtra(extra, purpose)
