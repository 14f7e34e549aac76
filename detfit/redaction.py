"""Keeping secrets out of text that is printed or stored."""

import re
from urllib.parse import parse_qsl, urlsplit

MASK = "***"

CONCEALED: dict[str, str] = {}
"""The secrets of this process's configs, each with the text that is shown in its place."""

_SHORTEST_CONCEALED = 6  # a shorter value would also be found inside ordinary words
_URL_IN_TEXT = re.compile(r"(?<![a-z\d+.-])[a-z][a-z\d+.-]*://\S*[^\s.,;:)'\"]", re.IGNORECASE)
_LOCAL_SCHEMES = ("file", "local")


def conceal(secret: str, shown: str = MASK) -> None:
    """From now on, `redact` replaces this value wherever it turns up, as in a library's error."""
    if len(secret) >= _SHORTEST_CONCEALED:
        CONCEALED[secret] = shown


def redact(text: str) -> str:
    for secret in sorted(CONCEALED, key=len, reverse=True):
        text = text.replace(secret, CONCEALED[secret])
    if "://" not in text:
        return text
    return _URL_IN_TEXT.sub(lambda url: redact_url(url[0]), text)


def redact_url(url: str) -> str:
    """Without the password and the query, which may be a signature. Anything but a URL is returned as it is."""
    scheme, separator, rest = url.partition("://")
    if not separator or scheme in _LOCAL_SCHEMES:
        return url
    try:
        parts = urlsplit(f"//{rest}")
    except ValueError:
        return f"{scheme}://{MASK}"
    if ":" in parts.netloc and "@" in rest.removeprefix(parts.netloc):
        # A password with an unescaped /, ? or # ends the parser's host early, and database libraries take those.
        return redact_url(f"{scheme}://{rest.partition(':')[0]}:{MASK}@{rest.rpartition('@')[2]}")
    host = parts.netloc.rpartition("@")[2]
    if parts.password:
        rest = rest.replace(parts.netloc, f"{parts.username}:{MASK}@{host}", 1)
    elif parts.username and parts.password is None and scheme.lower().endswith(("http", "https")):
        rest = rest.replace(parts.netloc, f"{MASK}@{host}", 1)  # a token in the user's place
    if parse_qsl(parts.query) or (parts.query and "=" not in parts.query):
        rest = f"{rest.partition('?')[0]}?{MASK}"
    return f"{scheme}://{rest}"
