"""Keeping text from running as a formula when a CSV file is opened in a spreadsheet.

Such text is written behind an apostrophe, which the reader takes off again.
"""

import re

FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def escape(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    return text[1:] if text[:1] == "'" and FORMULA.match(text) else text
