"""An alert in the form that its receiver accepts. Its text stays text: a variable's name can mention nobody."""

import html
from typing import Any

import orjson

from calibrant_stream.config import Monitor

MOST_SUMMARY = 1024  # characters, at PagerDuty


def webhook_body(content: bytes, settings: Monitor) -> bytes:
    alert, form = orjson.loads(content), settings.receiver
    text = f"Calibrant alert {alert['state']}: {alert['message']}"
    if form == "slack":
        return orjson.dumps({"text": html.escape(text, quote=False), "mrkdwn": False})
    if form == "teams":
        return orjson.dumps(_adaptive_card(text))
    if form == "pagerduty" and settings.routing_key:
        return orjson.dumps(_event(alert, text) | {"routing_key": settings.routing_key.get_secret_value()})
    return content


def _adaptive_card(text: str) -> dict[str, Any]:
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}  # a TextBlock reads Markdown
    card = {"type": "AdaptiveCard", "version": "1.4", "body": [block]}
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }


def _event(alert: dict[str, Any], text: str) -> dict[str, Any]:
    """Of the Events API, version 2. An alert's clearing resolves the incident that it opened."""
    payload = {
        "summary": text[:MOST_SUMMARY],
        "source": "calibrant",
        "severity": "warning" if alert["kind"] == "scores" else "error",
        "timestamp": alert["time"],
        "custom_details": alert,
    }
    action = "trigger" if alert["state"] == "raised" else "resolve"
    return {"event_action": action, "dedup_key": alert["episode"], "payload": payload}
