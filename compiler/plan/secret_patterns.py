"""Recognises tokens, keys and passwords, by the name that they are given or by their own form."""

import re
from collections.abc import Iterable, Iterator

REFERENCE = re.compile(r"\$\{env:([A-Za-z_][A-Za-z0-9_]*)\}")

_FORMS = re.compile(
    r"""(?<![\w/.-])(
        hf_[A-Za-z0-9]{30,} | sk-(?=[\w-]{0,200}[0-9A-Z])[\w-]{20,} | gh[pousr]_\w{20,} | AKIA[A-Z0-9]{16}
        | (?:github_pat_|glpat-|gsk_|xai-|nvapi-|wandb_v1_|xox[abprs]-|AIza)[\w-]{24,} | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    )
    | -----BEGIN[A-Z ]{1,30}PRIVATE\ KEY-----([^"]+)
    | (?:://|https?:/)[^\s/:@"]{0,200}:(?!\d+/)([^\s"]{1,500})@[\w\[]
    | ^(?!mailto:)[\w.-]{1,200}:([^\s"/]{1,500})@(?!sha256:)[\w.-]{1,200}(?::\d+)?/?$
    | ://([\w-]{16,200})@
    | [?&](?i:(?:x-\w{1,10}-)?sig(?:nature)?|(?:access_)?token|api_?key)=([\w%+/=.~-]{8,})
    | \bBearer\ ((?=[a-z]{0,200}[^a-z\s".,])[\w.~+/=-]{6,})
    | (?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)""",
    re.VERBOSE,
)
# As in a URL's query, a header, JSON, a command's option or a line of a spec.
_NAMED = re.compile(
    r"""(?<![\w-])(?=[\w-]{0,80}?(?i:key|token|secret|pa[st]|pw|auth|cred|cookie|bearer|sig))(?=
        (?: --([\w-]{1,80})\ + | ([\w-]{1,80}) \\?["']? \ {0,40}[=:]\ {0,40} )
        (?: \\?["'“]([^"'”\\\n]{1,4000}) | (?:(?:Bearer|Basic|Token)\ )?([^\s"'\\&;,()\[\]]{1,500}) )
    )""",
    re.VERBOSE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SURE_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credential|authorization|cookie|(api|access|secret|private)_?key"
    r"|(api|access|auth|hf|hub|bearer|refresh|session)_?token|(_|^)(auth|bearer)|_(pwd|pw))s?$"
)
_LIKELY_NAME = re.compile(r"((token|key)s?|(_|^)(pass|pat|sig|signature))$")
# In this field, most things that are called a token or a key are a piece of text or the name of a column.
_HARMLESS_NAME = re.compile(
    r"(_|^)(eos|bos|pad|unk|sep|mask|stop|end|start|special|think|thinking|answer|reward|prompt|column|sort|cache|label"
    r"|text|input|output|target|field|data|metric|score|response|question|solution|truth|source|info|max|min|public)_"
)
# Under any such name, `DATA_TOKEN` or `API_KEY_PROD`, a value that no person would make up is a secret.
_RELATED_NAME = re.compile(r"(_|^)(token|key|secret|password)s?(_|$)(?!.*(file|path|dir|folder)$)")
_GENERATED = re.compile(r"(?=.*[A-Za-z])(?=.*?(?=[A-Za-z0-9]{10})[A-Za-z]{0,40}\d)[\w+/=.~-]{16,4000}")
_STAND_INS = ("empty", "none", "null", "dummy", "true", "false")
_MASK = "*"
_SHORTEST_MASKED = 6  # a shorter value would be found in text that has nothing to do with it


def is_secret_name(name: str) -> bool:
    """Whether the name alone says so, as `password` does and `key` does not."""
    return bool(_SURE_NAME.search(_words(name)))


def may_be_secret_name(name: str) -> bool:
    """Whether the name says so, given a value that is no plain word."""
    words = _words(name)
    return bool(_SURE_NAME.search(words) or (_LIKELY_NAME.search(words) and not _HARMLESS_NAME.search(words)))


def secrets_in(text: str, name: str = "") -> list[str]:
    """The secrets in a value. `name` is its key or variable."""
    return [text] if _is_secret(name, text) else [text[start:end] for start, end in _spans(text)]


def has_secret_form(text: str) -> bool:
    return any(not REFERENCE.search(found[found.lastindex or 0]) for found in _FORMS.finditer(text))


def masked(text: str, known: Iterable[str] = ()) -> str:
    """The text with stars in place of its secrets and the `known` ones. Its length and lines stay."""
    spans = list(_spans(text))
    for secret in known:
        if len(secret) < _SHORTEST_MASKED:
            spans += [found.span(1) for found in re.finditer(f"""["`']({re.escape(secret)})["`']""", text)]
            continue
        spans += [found.span() for found in re.finditer(re.escape(secret), text)]
        # A message may have cut it short.
        for found in re.finditer(rf"({re.escape(secret[:_SHORTEST_MASKED])}\S*?)\.\.\.", text):
            if secret.startswith(found[1]):
                spans.append(found.span(1))
    if not spans:
        return text
    characters = list(text)
    for start, end in spans:
        characters[start:end] = re.sub(r"[^\r\n]", _MASK, text[start:end])
    return "".join(characters)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _FORMS.finditer(text):
        if not REFERENCE.search(found[found.lastindex or 0]):
            yield found.span(found.lastindex or 0)
    for found in _NAMED.finditer(text):
        value = 3 if found[3] else 4
        # Prose such as "the secret: keep it" has the same form.
        is_word = value == 4 and found[4].rstrip(".!?").isalpha() and text[found.start(4) - 1] != "="
        if not is_word and _is_secret(found[1] or found[2], found[value]):
            yield found.span(value)


def _is_secret(name: str, value: str) -> bool:
    words = _words(name)
    is_path = value.startswith(("/", "~/", "./")) and "credential" in words
    if not value or is_path or value.lower() in _STAND_INS or REFERENCE.search(value) or value[0] == "{":
        return False
    if _SURE_NAME.search(words) or (_RELATED_NAME.search(words) and _GENERATED.fullmatch(value)):
        return True
    if not may_be_secret_name(name) or not re.fullmatch(r"\w[!-~]{5,}", value):
        return False
    is_column = re.fullmatch(r"[a-z_.]{1,15}", value) and words.endswith(("key", "keys")) and not name.isupper()
    return not is_column


def _words(name: str) -> str:
    """`openAiKey2` and `OPEN-AI-KEY` are both `open_ai_key`."""
    return "_".join(_WORD.findall(name)).lower()
