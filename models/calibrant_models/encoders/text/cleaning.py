"""Undoing what word processors, web forms and exports do to a narrative, and recognising what stands in for one."""

import html
import re
import unicodedata

PLAIN_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")  # undoes a word processor's autocorrect
EXCEL_ESCAPE = re.compile(r"(?:_x005[Ff]){0,3}_x00[01][0-9A-Fa-f]_")  # a control character, such as _x000D_
COLOUR_CODE = re.compile(r"\x1b\[[\d;]{0,20}m")
ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7}|#[xX][0-9A-Fa-f]{1,6}|[A-Za-z]{2,8});")
# Strict, so that "speed <b and c> 30" is no tag.
ATTRIBUTES = r"""(?: [\w:-]{1,40}=(?:"[^"<>]{0,500}"|'[^'<>]{0,500}'|[^\s"'<>]{1,500})){0,20} ?/?>"""
BLOCK_TAG = re.compile(rf"</?(?:br|p|div|li|ul|ol|tr|td|table|tbody|h[1-6]|hr|html|body|pre){ATTRIBUTES}", re.I)
INLINE_TAG = re.compile(rf"</?(?:a|b|i|u|em|strong|span|font|o:p){ATTRIBUTES}", re.I)
ESCAPED_BREAK = re.compile(r"(?:\\r\\n)+|(?<=[.,;:!? ])(?:\\[rn])+")  # but not the \r of "left\right"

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


def clean(text: str) -> str:
    if "_x00" in text:
        text = EXCEL_ESCAPE.sub(" ", text)
    if "\x1b" in text:
        text = COLOUR_CODE.sub("", text)
    if "&" in text:
        text = ENTITY.sub(_character, text)
    if "<" in text:
        text = INLINE_TAG.sub("", BLOCK_TAG.sub(" ", text))
    if "\\" in text:
        text = ESCAPED_BREAK.sub(" ", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(PLAIN_PUNCTUATION)
    tidy = text.isprintable() and "  " not in text  # as most are, which is quicker to see than to make so
    return text.strip() if tidy else " ".join(text.split())


def is_null_word(text: str) -> bool:
    """Whether the text is only a program's way of writing that there is none."""
    return len(text := text.strip()) < 12 and text.lower().removesuffix(".") in NULL_WORDS and text != "."


def is_stock_placeholder(text: str) -> bool:
    """Whether a clean text speaks only of the report itself, as "see attached" and "[REDACTED]" do."""
    if UNAVAILABLE[0] in text or UNAVAILABLE[1] in text:
        return True
    return len(text) < 200 and bool(ONLY_PAPERWORK.fullmatch(text := text.lower()) and SAYS_ABSENT.search(text))


def _character(entity: re.Match[str]) -> str:
    """Some exports escape twice. A name that is no entity's is left as it stands, as in "R&notes;"."""
    plain = html.unescape(f"&{entity[1]};")
    return plain if len(plain) <= 2 else entity[0].replace("amp;", "")
