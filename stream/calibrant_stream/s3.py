"""Objects in Amazon S3, or in a store that speaks its protocol. The endpoint and credentials are AWS's usual ones."""

import random
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from calibrant_models.errors import UserError, require_extra

# Another write to that name is under way; or has just been made, and Cloudflare R2 takes one a second.
BUSY_S, BUSY_TRIES = {409: 0.05, 429: 1.0}, 20
EXPIRED = "Your AWS login has expired. Renew it, and start again."
UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|NO_CERTIFICATE|No such file")  # unlike a handshake that was cut
ABSENT = ("NoSuchKey", "404")


class StoreUnavailable(ConnectionError):
    """For now."""


@contextmanager
def without_waiting() -> Iterator[None]:
    """For a command, which ends on an outage that a role would wait out."""
    try:
        yield
    except StoreUnavailable as outage:
        raise UserError(f"S3 is unavailable: {outage}. Check AWS_ENDPOINT_URL and your network.") from None


class Bucket:
    """Names are relative to the URL, and "" is the URL itself."""

    def __init__(self, url: str) -> None:
        require_extra("aws", "An s3:// path", "boto3")
        import boto3
        from botocore.config import Config

        self.url = url.rstrip("/")
        self._bucket, _, self._prefix = self.url.removeprefix("s3://").partition("/")
        settings = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard"}, max_pool_connections=16)
        with self._asking():
            self._client = boto3.session.Session().client("s3", config=settings)

    def put(self, name: str, content: bytes) -> None:
        self._write(self._client.put_object, name, Body=content)

    def put_if_absent(self, name: str, content: bytes) -> bool:
        """What the store says. If its first answer was lost, it may deny a write that it took."""
        return self._write(self._client.put_object, name, Body=content, IfNoneMatch="*")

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
        self._write(self._client.delete_object, name)

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._asking():
            body = self._client.get_object(**self._at(name))["Body"]
            with path.open("wb") as file:
                shutil.copyfileobj(body, file)

    def upload(self, path: Path, name: str) -> None:
        with self._asking(), path.open("rb") as file:
            self._client.upload_fileobj(file, **self._at(name))

    def _write(self, request: Callable[..., object], name: str, **arguments: object) -> bool:
        """False if its condition does not hold."""
        with self._asking():
            for _ in range(BUSY_TRIES):
                try:
                    request(**self._at(name), **arguments)
                    return True
                except self._client.exceptions.ClientError as error:
                    if (status := _status(error)) == 412:
                        return False
                    if status not in BUSY_S:
                        raise
                time.sleep(BUSY_S[status] * random.uniform(1, 1.5))
        raise StoreUnavailable(f"{self.url} keeps answering {status} to a write")

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": "/".join(filter(None, [self._prefix, name]))}

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from botocore import exceptions

        remedy = "Check the bucket, AWS_ENDPOINT_URL, and your AWS credentials and permissions."
        damaged = exceptions.IncompleteReadError, exceptions.FlexibleChecksumError  # on its way
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ABSENT:
                raise FileNotFoundError(2, "No such object", self.url) from None
            status = _status(error)
            if (status >= 500 and code != "NotImplemented") or code == "RequestTimeout" or status in (408, 429):
                raise StoreUnavailable(f"{self.url} answers {code}") from None
            if code in ("ExpiredToken", "TokenRefreshRequired"):
                remedy = EXPIRED
            raise UserError(f"{self.url} answers {code}. {remedy}") from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, *damaged) as error:
            if isinstance(error, exceptions.SSLError) and UNTRUSTED.search(str(error)):
                advice = "Set AWS_CA_BUNDLE to a PEM file of its authority"
                raise UserError(f"The certificate of {self.url} is not trusted. {advice}.") from None
            raise StoreUnavailable(f"cannot reach {self.url} ({type(error).__name__})") from None
        except RuntimeError as error:
            if "still expired" not in str(error):
                raise
            raise UserError(f"Cannot use {self.url}. {EXPIRED}") from None
        except (
            exceptions.BotoCoreError
        ) as error:  # nearly all the rest are about settings and logins, and waiting mends none
            if error.kwargs.get("provider") == "container-role":
                raise StoreUnavailable(f"cannot get credentials for {self.url} from the container's agent") from None
            raise UserError(f"Cannot use {self.url}: {str(error).splitlines()[0].rstrip('.')}. {remedy}") from None


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])
