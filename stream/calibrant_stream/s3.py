"""Objects in Amazon S3, or in a store that speaks its protocol. The endpoint and credentials are AWS's usual ones."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calibrant_models.errors import UserError, require_extra

CONFLICT_TRIES = 20
ABSENT = ("NoSuchKey", "404")
TRANSIENT_CODES = ("ExpiredToken", "RequestTimeout")


class StoreUnavailable(ConnectionError):
    """For now."""


class Bucket:
    """Names are relative to the URL, and "" is the URL itself."""

    def __init__(self, url: str) -> None:
        require_extra("aws", "An s3:// path", "boto3")
        import boto3
        from botocore.config import Config

        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        # Many stores know nothing of the checksums that boto3 otherwise adds.
        settings = Config(
            connect_timeout=5,
            read_timeout=20,
            retries={"mode": "standard"},
            max_pool_connections=16,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._asking():
            self._client = boto3.session.Session().client("s3", config=settings)

    def put(self, name: str, content: bytes) -> None:
        with self._asking():
            self._client.put_object(**self._at(name), Body=content)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        """What the store says. If its first answer was lost, it may deny a write that it took."""
        with self._asking():
            for _ in range(CONFLICT_TRIES):
                try:
                    return bool(self._client.put_object(**self._at(name), Body=content, IfNoneMatch="*"))
                except self._client.exceptions.ClientError as error:
                    if (status := _status(error)) == 412:
                        return False
                    if status != 409:  # another write to that name is under way
                        raise
                time.sleep(0.05)
        raise StoreUnavailable(f"{self.url} keeps answering 409 to a conditional write")

    def get(self, name: str) -> bytes | None:
        with self._asking():
            try:
                return bytes(self._client.get_object(**self._at(name))["Body"].read())
            except self._client.exceptions.NoSuchKey:
                return None

    def list(self, folder: str = "") -> dict[str, float]:
        """Everything under it, with the time at which it was written."""
        under, own = (key + "/" if (key := self._at(name)["Key"]) else "" for name in (folder, ""))
        with self._asking():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=under)
            found = (each for page in pages for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
            return {each["Key"].removeprefix(own): each["LastModified"].timestamp() for each in found}

    def delete(self, name: str) -> None:
        with self._asking():
            self._client.delete_object(**self._at(name))

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._asking():
            body = self._client.get_object(**self._at(name))["Body"]
            with path.open("wb") as file:
                shutil.copyfileobj(body, file)

    def upload(self, path: Path, name: str) -> None:
        with self._asking(), path.open("rb") as file:
            self._client.upload_fileobj(file, **self._at(name))

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": "/".join(filter(None, [self._prefix, name]))}

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from botocore import exceptions

        remedy = "Check the bucket, AWS_ENDPOINT_URL, and your AWS credentials and permissions."
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ABSENT:
                raise FileNotFoundError(2, "No such object", self.url) from None
            if (
                (_status(error) >= 500 and code != "NotImplemented")
                or code in TRANSIENT_CODES
                or _status(error) in (408, 429)
            ):
                raise StoreUnavailable(f"{self.url} answers {code}") from None
            raise UserError(f"{self.url} answers {code}. {remedy}") from None
        except (exceptions.NoCredentialsError, exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise UserError(f"Cannot use {self.url}: {str(error).splitlines()[0]}. {remedy}") from None
        except exceptions.BotoCoreError as error:
            raise StoreUnavailable(f"cannot reach {self.url} ({type(error).__name__})") from None


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
