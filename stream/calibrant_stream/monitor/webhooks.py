"""An alert in the form that its receiver accepts. Its text stays text: a variable's name can mention nobody."""

import html
from typing import Any

import orjson

from calibrant_stream.config import Monitor

MOST_SUMMARY = 1024  # characters, at PagerDuty


def webhook_bodies(content: bytes, settings: Monitor) -> list[bytes]:
    """To be posted in turn."""
    alert, form = orjson.loads(content), settings.receiver
    text = f"Calibrant {alert.get('severity', 'alert') if alert['state'] == 'raised' else 'alert'} {alert['state']}: "
    text += alert["message"]
    if form == "slack":
        return [orjson.dumps({"text": html.escape(text, quote=False), "mrkdwn": False})]
    if form == "teams":
        return [orjson.dumps(_adaptive_card(text))]
    if form == "pagerduty" and settings.routing_key:
        key = {"routing_key": settings.routing_key.get_secret_value()}
        return [orjson.dumps(event | key) for event in _events(alert, text)]
    return [content]


def _adaptive_card(text: str) -> dict[str, Any]:
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}  # a TextBlock reads Markdown
    card = {"type": "AdaptiveCard", "version": "1.4", "body": [block]}
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }


def _events(alert: dict[str, Any], text: str) -> list[dict[str, Any]]:
    """Of the Events API, version 2. An alert's clearing resolves the incident that it opened.

    PagerDuty only logs a second trigger of an open incident. So a warning that has become an error is resolved first.
    """
    payload = {
        "summary": text[:MOST_SUMMARY],
        "source": "calibrant",
        "severity": alert.get("severity", "warning"),  # release 0.2.0 gave none
        "timestamp": alert["time"],
        "custom_details": alert,
    }
    actions = ["resolve"] * (alert["id"] != alert["episode"]) + ["trigger"] * (alert["state"] == "raised")
    return [{"event_action": action, "dedup_key": alert["episode"], "payload": payload} for action in actions]
