"""Keeping secrets out of the files and messages that batchwell writes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

HIDDEN = "__hidden__"

# A name is judged by its last word, so `password_file` and `token_column` are settings.
_SECRET_WORDS = {
    *("password", "passwd", "passphrase", "pwd", "secret", "secrets", "credential", "credentials"),
    *("apikey", "auth", "authorization", "bearer", "cookie", "cookies", "jwt"),
}
_KINDS_OF_SECRET_KEY = {
    *("access", "account", "api", "app", "auth", "client", "encryption", "licence", "license", "master", "private"),
    *("secret", "service", "shared", "signing", "ssh", "subscription", "aws", "hf", "openai", "wandb"),
}
_KINDS_OF_SYMBOL = {
    *("blank", "bos", "boundary", "class", "cls", "delimiter", "empty", "end", "eos", "first", "last", "mask", "null"),
    *("oov", "pad", "padding", "per", "sep", "separator", "sil", "silence", "sos", "space", "special", "start", "stop"),
    *("unk", "unknown", "word"),
}
_SECRET_PARAMETERS = {"sig", "signature", "key", "hmac"}  # these are secrets only in a URL's query
_TABLES_OF_WORDS = {"columns", "lexicon", "slots", "spec", "symbols", "vocab", "vocabularies", "vocabulary"}
_HARMLESS_STORAGE_OPTIONS = {
    *("endpoint_url", "region", "region_name", "profile", "project", "account_name", "host", "port", "user"),
    *("username", "addressing_style", "signature_version", "verify", "target_protocol", "max_attempts", "mode"),
    *("block_size", "default_block_size", "default_cache_type", "max_concurrency", "max_pool_connections"),
    *("timeout", "connect_timeout", "read_timeout"),
}

# A Path keeps one slash of the two. A password may hold an unescaped / ? or #, unless it then reads as a port.
_LOGIN = re.compile(
    r"(?<![a-z0-9+])(?P<scheme>[a-z][a-z0-9+]+)(?P<slashes>://?)"
    r"(?P<login>[^\s/?#]+|[^\s/?#:\[]+:(?!:|\d*[/?#])[^\s@]+)@",
    re.IGNORECASE,
)
_PARAMETER = re.compile(r"(?<=[?&])(?P<name>[\w.-]+)=(?P<value>(?:(?!::)[^\s&#'\"])*[^\s&#'\".,:;)\]}])")
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?!(?:.*_){3})[\w+/=-]{20,}")
_ASSIGNMENT = re.compile(
    r"(?<![\w.?&/-])(?P<name>[\w.-]+)(?:=|['\"]: ?)"
    r"(?=(?P<quote>['\"]?)(?P<value>(?<=['\"])[^'\"]+|[^\s'\";,&(){}\[\]]+))"
)


def redact(value: Any) -> Any:
    """A copy of a text, or of nested dicts, lists and tuples, with `HIDDEN` in place of each secret.

    Secrets are the logins and signatures in URLs, the values of options with names like `password` or `api_key`,
    and all `storage_options` that are not known to be harmless.
    """
    return _redact(value, by_name=True, in_storage_options=False)


def drop_hidden(value: Any) -> tuple[Any, list[str]]:
    """The value without what `redact` hid, and the dotted names of those places.

    A URL loses its hidden parts. Any other entry that holds `HIDDEN` is removed.
    """
    names: list[str] = []

    def without_hidden(item: Any, name: str) -> Any:
        if isinstance(item, str) and HIDDEN in item:
            names.append(name)
            item = strip_url(item)
            return HIDDEN if HIDDEN in item else item
        if not isinstance(item, Mapping | list | tuple):
            return item
        entries = item.items() if isinstance(item, Mapping) else enumerate(item)
        places = ((key, each, f"{name}.{key}" if name else str(key)) for key, each in entries)
        cleaned = {without_hidden(key, place): without_hidden(each, place) for key, each, place in places}
        kept = {key: each for key, each in cleaned.items() if each is not HIDDEN}
        return kept if isinstance(item, Mapping) else _same_type_as(item, list(kept.values()))

    result = without_hidden(value, "")
    return None if result is HIDDEN else result, names


def strip_url(url: str) -> str:
    """A URL without its secrets."""
    url = re.sub(rf":?{HIDDEN}@", lambda login: "@" if login[0][0] == ":" else "", _redact_urls(url))
    url = re.sub(rf"(?<=[?&])[\w.-]+={HIDDEN}&", "", url)
    return re.sub(rf"[?&][\w.-]+={HIDDEN}", "", url)


def _redact(value: Any, *, by_name: bool, in_storage_options: bool) -> Any:
    if isinstance(value, str | PurePath):
        text = _redact_text(str(value))
        return value if text == str(value) else text
    if isinstance(value, list | tuple):
        items = [_redact(item, by_name=by_name, in_storage_options=in_storage_options) for item in value]
        return _same_type_as(value, items)
    if not isinstance(value, Mapping):
        return value
    if len(value) > 1 and not in_storage_options and all(type(item) in (int, float) for item in value.values()):
        by_name = False  # words with their numbers or weights
    redacted = {}
    for key, item in value.items():
        path = str(key).split(".")
        is_storage = in_storage_options or "storage_options" in path
        is_unknown = is_storage and path[-1] not in _HARMLESS_STORAGE_OPTIONS and not isinstance(item, Mapping)
        is_set = item is not None and not isinstance(item, bool) and not (isinstance(item, str) and not item)
        if is_set and (is_unknown or (by_name and _is_secret(path[-1], item))):
            item = HIDDEN
        has_options = by_name and _TABLES_OF_WORDS.isdisjoint(path)
        redacted[redact(key)] = _redact(item, by_name=has_options, in_storage_options=is_storage)
    return redacted


def _redact_urls(text: str) -> str:
    return _PARAMETER.sub(_hide_parameter, _LOGIN.sub(_hide_login, text)) if ":/" in text or "?" in text else text


def _redact_text(text: str) -> str:
    text = _redact_urls(text)
    end = len(text)
    for match in reversed(list(_ASSIGNMENT.finditer(text))):  # as in a repr or a command line
        is_unset = not match["quote"] and match["value"].lower() in ("none", "null", "true", "false", "...")
        if _is_secret(match["name"], match["value"]) and not is_unset:
            text = text[: match.start("value")] + HIDDEN + text[min(match.end("value"), end) :]
            end = match.start("value") + len(HIDDEN)
    return text


def _hide_login(match: re.Match[str]) -> str:
    scheme, (user, colon, _) = match["scheme"].lower(), match["login"].partition(":")
    if scheme.endswith(("http", "https")):  # where the user name may be a token
        return f"{match['scheme']}{match['slashes']}{HIDDEN}@"
    # Elsewhere a lone name is a user or a container, and fsspec's github://owner:repository@commit is no login.
    return f"{match['scheme']}{match['slashes']}{user}:{HIDDEN}@" if colon and scheme != "github" else match[0]


def _hide_parameter(match: re.Match[str]) -> str:
    is_secret = _is_secret(match["name"], match["value"]) or _words(match["name"])[-1] in _SECRET_PARAMETERS
    return f"{match['name']}={HIDDEN}" if is_secret else match[0]


def _is_secret(name: str, value: object) -> bool:
    *_, kind, last = ["", "", *(word for word in _words(name) if word not in ("header", "value"))]
    looks_random = isinstance(value, str) and _RANDOM_TEXT.fullmatch(value) is not None
    is_number = re.fullmatch(r"[-\d.e, ()[\]]{1,12}", str(value)) is not None
    is_size = is_number and kind not in ("", *_KINDS_OF_SECRET_KEY)  # as in d_token=192
    return (
        last in _SECRET_WORDS
        or (last == "key" and (kind in _KINDS_OF_SECRET_KEY or looks_random))
        or (last == "token" and kind not in _KINDS_OF_SYMBOL and not is_size)
        or (kind, last) == ("connection", "string")
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [""]


def _same_type_as(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    with suppress(AttributeError, TypeError):
        return sequence._make(items)  # type: ignore[union-attr]  # a named tuple
    return items if isinstance(sequence, list) else tuple(items)
