"""Undoing what word processors, web forms and exports do to a narrative, and recognising what stands in for one."""

import html
import re
import unicodedata
from collections.abc import Callable

from calibrant_models.encoders.text.rtf import without_rtf

PLAIN_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")  # undoes a word processor's autocorrect
EXCEL_ESCAPE = re.compile(r"(?:_x005[Ff]){0,3}_x00[01][0-9A-Fa-f]_")  # a control character, such as _x000D_
COLOUR_CODE = re.compile(r"\x1b\[[\d;]{0,20}m")
ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9A-Fa-f]{1,6}|[A-Za-z]{2,8});")
# Strict, so that "speed <b and c> 30" is no tag.
ATTRIBUTES = r"""(?: [\w:-]{1,40}=(?:"[^"<>]{0,500}"|'[^'<>]{0,500}'|[^\s"'<>]{1,500})){0,20} ?/?>"""
BLOCK_TAG = re.compile(rf"</?(?:br|p|div|li|ul|ol|tr|td|table|tbody|h[1-6]|hr|html|body|pre){ATTRIBUTES}", re.I)
INLINE_TAG = re.compile(rf"</?(?:a|b|i|u|em|strong|span|font|o:p){ATTRIBUTES}", re.I)
ESCAPED_BREAK = re.compile(r"(?:\\r\\n)+|(?<=[.,;:!? ])(?:\\[rn])+")  # but not the \r of "left\right"

TICKS = "☐☑☒✓✔✕✖✗✘"  # which answer the word beside them
EMOJI = re.compile(f"[\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff\ufe0f©®™](?<![{TICKS}])")
SIGN = re.compile(r"[^\w\s\x00-\x7f\ufffd](?:(?<=[A-Za-z]{3}.)|(?=[A-Za-z]{3}))")  # that touches a word
SOFT_HYPHEN = re.compile(r"\xad(?: *[\r\n]\s*)?")
HYPHEN_AT_END = re.compile(r"[-‐][ \t]*[\r\n\u2028]")
BROKEN_WORD = re.compile(rf"(?<![^\W\d_])([^\W\d_]{{1,40}}+){HYPHEN_AT_END.pattern}\s*(?=([^\W\d_]{{1,40}}))")

NULL_WORDS = frozenset(
    {"", "na", "n/a", "#n/a", "n.a", "nan", "null", "(null)", "<null>", "[null]", "<na>", "nat", "\\n", "none", "nil"}
    | {"undefined", "(blank)", "#value!", "#ref!", "#name?", "#null!", "#div/0!", "#num!"}
)
# Change capture's mark for a long column that did not change, as text and in base64.
UNAVAILABLE = ("__debezium_unavailable_value", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ")
ABSENCE = (
    "see|refer|attached|attachments?|enclosed|pending|awaiting|follow|redacted|withheld|removed|confidential|"
    "no|not|none|unknown|unk|unavailable|missing|blank|empty|tbd|tba|test|testing|placeholder|duplicate|same|x{3,}|"
    "详?见附件|暂无|无|不详|未知|待补充|不明|なし|特になし|調査中|別紙参照|別紙のとおり"
)
PAPERWORK = (
    "narratives?|descriptions?|summary|details?|information|info|text|comments?|notes?|data|reports?|records?|files?|"
    "documents?|form|police|investigation|business|personal|privacy|available|provided|given|entered|applicable|"
    r"supplement(?:al)?|dated|number|page|case|\d+|"
    "above|below|previous|original|further|contains?|please|yet|may|is|was|the|this|a|as|at|to|for|in|on|of|time|be"
)
SAYS_ABSENT = re.compile(rf"\b(?:{ABSENCE})\b")
ONLY_PAPERWORK = re.compile(rf"\W*(?:(?:{ABSENCE}|{PAPERWORK})\b\W*){{1,20}}")


def clean(text: str, is_one_word: Callable[[str, str], bool] | None = None) -> str:
    """`is_one_word` tells if the halves around a hyphen at a line's end are one word. Without it the hyphen stays."""
    text = without_rtf(text)
    if "_x00" in text:
        text = EXCEL_ESCAPE.sub("\n", text)
    if "\x1b" in text:
        text = COLOUR_CODE.sub("", text)
    if "&" in text:
        text = ENTITY.sub(_character, text)
    if "<" in text:
        text = INLINE_TAG.sub("", BLOCK_TAG.sub("\n", text))
    if "\\" in text:
        text = ESCAPED_BREAK.sub("\n", text)
    if not text.isascii():
        # No encoder has learned what an emoji means in a report, and one can outweigh the words beside it.
        text = plain if (plain := EMOJI.sub(" ", text)).strip() else text
        text = unicodedata.normalize("NFKC", SIGN.sub(_without_symbol, SOFT_HYPHEN.sub("", text)))
        text = text.translate(PLAIN_PUNCTUATION)
    if text.isprintable() and "  " not in text:  # as most are, which is quicker to see than to make so
        return text.strip()
    if HYPHEN_AT_END.search(text):
        text = BROKEN_WORD.sub(
            lambda found: found[1] + "-" * (not (is_one_word and is_one_word(found[1], found[2]))), text
        )
    return " ".join(text.split())


def is_null_word(text: str) -> bool:
    """Whether the text is only a program's way of writing that there is none."""
    return len(text := text.strip()) < 12 and text.lower().removesuffix(".") in NULL_WORDS and text != "."


def is_stock_placeholder(text: str) -> bool:
    """Whether a clean text speaks only of the report itself, as "see attached" and "[REDACTED]" do."""
    if UNAVAILABLE[0] in text or UNAVAILABLE[1] in text:
        return True
    return len(text) < 200 and bool(ONLY_PAPERWORK.fullmatch(text := text.lower()) and SAYS_ABSENT.search(text))


def _without_symbol(sign: re.Match[str]) -> str:
    """A tokenizer takes a symbol, such as an arrow, for part of the word that it touches."""
    if unicodedata.category(sign[0]) not in ("So", "Sm"):
        return sign[0]
    return f" {sign[0]} " if sign[0] in TICKS else " "


def _character(entity: re.Match[str]) -> str:
    """Some exports escape twice. A name that is no entity's is left as it stands, as in "R&notes;"."""
    plain = html.unescape(f"&{entity[1]};")
    return plain if len(plain) <= 2 else entity[0].replace("amp;", "")
