import asyncio
import json
import time
from dataclasses import replace
from email.utils import formatdate
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from calibrant_models.drift.alerts import Finding, escalate, raise_alert
from calibrant_models.drift.store import Alert, Store
from calibrant_models.errors import UserError
from calibrant_stream.config import Monitor
from calibrant_stream.monitor.outbox import deliver, to_webhook
from tests.support.stand_in import PagerDuty, StandIn

ALERT = {"id": "a1", "episode": "a1", "time": "2021-03-01T08:00:00Z", "kind": "calibration", "state": "raised"}
ALERT["severity"] = "warning"
ALERT["message"] = "<!channel> [x](http://example.invalid) & more"
CLEARED = {"id": "a3", "state": "cleared", "severity": "info"}


def post(url, alert=ALERT, **settings):
    asyncio.run(
        to_webhook(url, Monitor(webhook=url, **settings))(SimpleNamespace(id="a1", json=json.dumps(alert).encode()))
    )


def test_each_receiver_gets_its_own_form_and_names_stay_text():
    with StandIn(lambda _: {}) as receiver:
        for form in ("auto", "slack", "teams", "pagerduty"):
            post(receiver.url, webhook_format=form, routing_key="key")
        post(receiver.url, ALERT | {"id": "a2", "state": "cleared"}, webhook_format="pagerduty", routing_key="key")
    plain, slack, teams, raised, cleared = (request.body for request in receiver.requests)
    assert plain == ALERT and "&lt;!channel&gt;" in slack["text"] and slack["mrkdwn"] is False
    assert teams["attachments"][0]["content"]["body"][0]["inlines"][0]["text"].endswith(ALERT["message"])
    assert [(each["event_action"], each["dedup_key"]) for each in (raised, cleared)] == [
        ("trigger", "a1"),
        ("resolve", "a1"),
    ]
    assert raised["routing_key"] == "key" and {"summary", "source", "severity"} <= raised["payload"].keys()


def test_pagerduty_gets_the_severity_and_a_new_incident_when_that_rises():
    with PagerDuty() as pager:
        for changes, severities in (({}, ["warning"]), ({"id": "a2", "severity": "error"}, ["error"]), (CLEARED, [])):
            post(pager.url, ALERT | changes, webhook_format="pagerduty", routing_key="key")
            assert list(pager.open.values()) == severities


@pytest.mark.parametrize("form", [str, lambda seconds: formatdate(time.time() + seconds + 1, usegmt=True)])
def test_no_alert_is_posted_until_retry_after_has_passed(form):
    times = []

    def receiver(_):
        times.append(time.monotonic())
        return {} if times[1:] else (429, {"Retry-After": form(2)})

    async def run(url):
        store = Store(None)
        for id_ in ("a1", "a2"):
            content = json.dumps(ALERT | {"id": id_, "episode": id_}).encode()
            store.add_alert(Alert(id_, "calibration", id_, None, True, 0, 0, content))
        job = asyncio.create_task(deliver(store, "posted", to_webhook(url, Monitor(webhook=url)), Mock()))
        while store.undelivered("posted") and not job.done():
            await asyncio.sleep(0.05)

    with StandIn(receiver) as server:
        asyncio.run(run(server.url))
    assert len(times) == 3 and times[1] - times[0] >= 2


def test_a_warning_whose_reply_was_lost_is_still_followed_by_its_error():
    async def run(url):
        settings = Monitor(webhook=url, webhook_format="pagerduty", routing_key="key")
        store, send = Store(None), to_webhook(url, settings)
        raise_alert(store, finding := Finding("calibration", "b", "v", "Off.", {}, "", 0, 0, 0))

        async def lossy(alert):
            await send(alert)
            if len(store.alerts()) == 1:
                escalate(store, alert, replace(finding, size=1))
                raise TimeoutError

        job = asyncio.create_task(deliver(store, "posted", lossy, Mock()))
        while store.undelivered("posted") and not job.done():
            await asyncio.sleep(0.05)

    with PagerDuty() as pager:
        asyncio.run(run(pager.url))
    assert list(pager.open.values()) == ["error"]


def test_the_host_settles_the_form():
    workflows = ("prod-1.westeurope.logic.azure.com:443", "default0a.36.environment.api.powerplatform.com")
    assert {Monitor(webhook=f"https://{host}/x").receiver for host in workflows} == {"teams"}
    hosts = ("hooks.slack.com", "acme.webhook.office.com", "events.pagerduty.com", "hooks.slack.com.example.invalid")
    assert [Monitor(webhook=f"https://{host}/x").receiver for host in hosts] == ["slack", "teams", "pagerduty", "json"]
    with pytest.raises(UserError, match="ROUTING_KEY"):
        to_webhook("", Monitor(webhook_format="pagerduty"))


def test_alerts_go_through_the_proxy_unless_they_stay_on_this_machine(monkeypatch):
    with StandIn(lambda _: (403, {})) as proxy, StandIn(lambda _: {}) as local:
        for name in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, proxy.url)
        post(local.url)
        with pytest.raises(Exception, match="403"):
            post("https://alerts.example.invalid/hook")
    assert [(each.method, each.path) for each in proxy.requests] == [("CONNECT", "alerts.example.invalid:443")]
