"""Narratives that a claims system or a word processor stored as Rich Text Format."""

import re

from striprtf.striprtf import font_table_group, rtf_to_text

START = "{\\rtf"
BRACE = re.compile(r"\\.|[{}]")
MOST_FONT_CHARACTERS = 30_000
UNREADABLE = "\ud800"  # a lone surrogate, for which a text gets no score


def without_rtf(text: str) -> str:
    """A narrative that was joined from several columns may hold several documents, and plain text between them."""
    if START not in text:
        return text
    before, *documents = text.split(START)
    return "\n".join([before, *(_plain(START + each) for each in documents)])


def _plain(text: str) -> str:
    depth, end = 0, len(text)
    for found in BRACE.finditer(text):
        if not (depth := depth + {"{": 1, "}": -1}.get(found[0], 0)):
            end = found.end()
            break
    document = text[:end].replace("HYPERLINK", "")  # or each link's address is added to its words
    fonts = font_table_group(document)
    if len(fonts) > MOST_FONT_CHARACTERS or not fonts.rstrip("} \r\n").endswith(";"):
        document = document.replace("\\fonttbl", "\\*")  # striprtf could take hours over it, and stall a scorer
    try:
        plain: str = rtf_to_text(document, errors="replace")
    except (ValueError, TypeError, LookupError, OverflowError):
        return UNREADABLE
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace") + text[end:]  # an emoji comes in halves
