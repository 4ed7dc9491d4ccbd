"""Telling what is plainly a secret, from its form or from the name that it is kept under.

Both rules are narrow on purpose. What they match cannot be saved and does not count for ``model_version``, so a
vocabulary, a column's name or a hash must never match.
"""

from __future__ import annotations

import re

from ..errors import HIDDEN, hidden_values

SHORTEST = 8

# Each kind of key has a fixed beginning, and then a pattern for the rest.
_KEYS = {
    "sk-": r"(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]+",  # OpenAI, Anthropic and the services that copy them
    "sk_live_": r"[A-Za-z0-9]{16,}",  # Stripe
    "rk_live_": r"[A-Za-z0-9]{16,}",
    "gsk_": r"[A-Za-z0-9]{40,}",  # Groq
    "hf_": r"[A-Za-z0-9]{30,}",  # Hugging Face
    "dapi": r"[0-9a-f]{32}(?:-\d)?",  # Databricks
    "AKIA": r"[A-Z2-7]{16}",  # AWS
    "AIza": r"[\w-]{35}",  # Google
    "gh": r"[pousr]_[A-Za-z0-9]{36,}",  # GitHub
    "github_pat_": r"\w{40,}",
    "glpat-": r"[\w-]{20,}",  # GitLab
    "xox": r"[abpr]-\d+-[A-Za-z0-9-]{10,}",  # Slack
    "eyJ": r"[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{16,}",  # a signed JSON Web Token
    "Bearer ": r"(?=[\w.~+/-]*\d)[\w.~+/=-]{16,}",
    "-----BEGIN ": r"[A-Z ]*PRIVATE KEY-----[\w\s+/=:,\\-]{40,}",
}
_KEY_PATTERNS = {
    start: re.compile(rf"{start}(?<![A-Za-z0-9]{start}){rest}(?![A-Za-z0-9])", re.ASCII)
    for start, rest in _KEYS.items()
}
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/@{}<>%$][^\s/@]*)(?=@)")
_PASSWORD_NAME = r"password|passwd|passphrase|pwd"
_KEY_NAME = r"(?:api|access|account|auth|private|secret|subscription)[ _-]?key|secret|token|authorization"
_NAME = re.compile(rf"(?:(?P<password>{_PASSWORD_NAME})|{_KEY_NAME})$", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"=([^\s&;'\"]{8,})")


def masked(text: str, name: str = "") -> str:
    """``text`` with a mark in place of each secret in it. ``name`` is that of its variable, attribute or key."""
    if len(text) < SHORTEST:
        return text
    for value in hidden_values():  # Whatever a zs.Secret has given is one.
        text = text.replace(value, HIDDEN) if len(value) >= SHORTEST else text
    for start, pattern in _KEY_PATTERNS.items():
        text = pattern.sub(HIDDEN, text) if start in text else text
    if "://" in text:
        text = _PASSWORD_IN_URL.sub(lambda it: it[1] + HIDDEN if _is_password(it[2]) else it[0], text)
    text = _ASSIGNMENT.sub(_masked_assignment, text)
    return HIDDEN if _is_secret(text, name) else text


def _masked_assignment(found: re.Match[str]) -> str:
    """As in a URL's query or a connection string."""
    name = found.string[max(found.start() - 40, 0) : found.start()]
    return f"={HIDDEN}" if _is_secret(found[1], name) else found[0]


def is_secrets_name(name: str) -> bool:
    return bool(_NAME.search(name))


def _is_secret(text: str, name: str) -> bool:
    if not (found := _NAME.search(name)):
        return False
    if found["password"]:
        return _is_password(text)
    key = re.fullmatch(r"(?:(?:Basic|Bearer|Token) )?([\w.~+/=-]{16,})", text, re.ASCII)
    return key is not None and _looks_random(key[1])


def _is_password(text: str) -> bool:
    return bool(re.fullmatch(r"\S{8,}", text)) and _looks_random(text)


def _looks_random(text: str) -> bool:
    """Names such as ``feature_12`` or ``varchar(255)`` have one case, and keep their digits together."""
    has_all_kinds = all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return has_all_kinds or len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", text)) >= 3
