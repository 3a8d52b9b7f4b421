import logging
import os
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

import calibrant
from calibrant.cli import main
from calibrant_stream.local.broker import local_broker
from tests.support import tiny
from tests.support.programs import BUCKET, S3_LOGIN, program, seaweedfs


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("CALIBRANT_DATA"):
        pytest.skip("CALIBRANT_DATA does not name the folder of real data")
    return Path(os.environ["CALIBRANT_DATA"])


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny.write_encoder(tmp_path_factory.mktemp("tiny") / "encoder")


@pytest.fixture(scope="session")
def bundle(encoder):
    return tiny.write_bundle(encoder.parent / "bundle", encoder)


@pytest.fixture(scope="session")
def model(bundle):
    return calibrant.load(bundle)


@pytest.fixture
def brief_training():
    with tiny.brief_training():
        yield


@pytest.fixture(scope="session")
def fast_bundle(encoder):
    with tiny.brief_training():
        return tiny.write_bundle(encoder.parent / "fast", encoder, rows=1500, mode="fast")


@pytest.fixture(scope="session")
def fast_model(fast_bundle):
    return calibrant.load(fast_bundle)


@pytest.fixture(params=["model", "fast_model"])
def either_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def broker():
    with local_broker() as started:
        yield started


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Runs a command in this process, in the test's folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    # A command may set up logging, to a stream that closes with the test.
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["calibrant", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capfd.readouterr()
        assert (exit_.value.code or 0) == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def page():
    """A page in a real browser, with what it tried to fetch in `fetched` and any dialog in `dialogs`."""
    browser = program("chromium", "chromium-browser", "google-chrome", source="Debian")
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=browser).new_page(viewport={"width": 1100, "height": 900})
        opened.fetched, opened.dialogs = [], []
        opened.on("request", lambda request: opened.fetched.append(request.url))
        opened.on("dialog", lambda dialog: (opened.dialogs.append(dialog.message), dialog.dismiss()))
        yield opened


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of an empty prefix."""
    for name, value in (S3_LOGIN | {"AWS_ENDPOINT_URL": s3_server}).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"
