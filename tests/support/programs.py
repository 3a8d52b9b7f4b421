"""Programs that some tests need. CI must have them; elsewhere those tests are skipped."""

import hashlib
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import boto3
import pytest

from calibrant_models.files import cache_folder
from calibrant_stream.local.broker import JAVA_OPTIONS, free_port

BUCKET = "reports"
S3_LOGIN = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "tester-secret", "AWS_DEFAULT_REGION": "us-east-1"}
APICURIO = "apicurio-registry-app-2.3.1.Final"
APICURIO_URL = (
    f"https://repo.maven.apache.org/maven2/io/apicurio/apicurio-registry-app/2.3.1.Final/{APICURIO}-all.tar.gz"
)
APICURIO_SHA256 = "be3a1b4358cf0e4a1b11a8a4dca04ea9c25f575fb70a9fc93d3f2df0f8fbbfd8"


def program(*names, source):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"there is no {names[0]} on the PATH; {source} has it")
    return found


@contextmanager
def server(command, ready_url, log, **options):
    """Runs until the block ends, which begins once the URL answers."""
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, log.read_text()[-3000:]
                try:
                    urllib.request.urlopen(ready_url, timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.1)
            else:
                pytest.fail(f"{ready_url} never answered\n{log.read_text()[-3000:]}")
            yield process
        finally:
            process.kill()


@contextmanager
def seaweedfs(folder):
    """Gives the URL of its S3 endpoint, which has one bucket."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    settings = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3.port.iceberg": 0}
    settings |= {
        "master.volumeSizeLimitMB": 64,
        "master.telemetry": "false",
        "volume.minFreeSpace": 0,
        "master.electionTimeout": "1s",
    }
    command = [program("weed", source="conda-forge's seaweedfs"), "server", "-s3"]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    options = [f"-{name}={value}" for name, value in settings.items()]
    with server([*command, *options], f"{url}/status", folder / "log", cwd=folder, env=os.environ | S3_LOGIN):
        client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=url,
            aws_access_key_id=S3_LOGIN["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=S3_LOGIN["AWS_SECRET_ACCESS_KEY"],
        )
        client.create_bucket(Bucket=BUCKET)
        yield url


@contextmanager
def apicurio(folder):
    """Gives the process, and the URL of its Confluent-compatible API."""
    java, home = program("java", source="Debian's default-jdk-headless"), cache_folder(APICURIO)
    if not (home / "unpacked").exists():
        with urllib.request.urlopen(APICURIO_URL) as response:
            archive = response.read()
        assert hashlib.sha256(archive).hexdigest() == APICURIO_SHA256
        subprocess.run(["tar", "xz", "-C", home], input=archive, check=True)
        (home / "unpacked").touch()
    url = f"http://127.0.0.1:{(port := free_port())}/apis/ccompat/v6"
    settings = [*JAVA_OPTIONS, "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
    with server(
        [java, *settings, "-jar", home / f"{APICURIO}-runner.jar"], f"{url}/subjects", folder / "log"
    ) as process:
        yield process, url
