"""`tokenlift diagnose`: asks a running server what is wrong."""

import http.client
import json
import os
import shutil
import textwrap
import urllib.error
import urllib.request
from typing import Any

from tokenlift.errors import SetupError

_KEY_VARIABLE = "TOKENLIFT_API_KEY"
_UNWELL = 3  # the exit status; 1 and 2 are for errors


def diagnose(url: str, window: int) -> None:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    diagnosis = _ask(base, window)
    print(diagnosis["summary"])
    for finding in diagnosis["findings"]:
        print(f"\n{finding['title']}")
        for figure in finding["figures"]:
            _print("  - ", figure)
        _print("  Try: ", finding["advice"])
    if diagnosis["findings"]:
        raise SystemExit(_UNWELL)


def _print(lead: str, text: str) -> None:
    width = max(40, min(100, shutil.get_terminal_size().columns))
    print(textwrap.fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead)))


def _ask(base: str, window_s: int) -> dict[str, Any]:
    if not base.startswith(("http://", "https://")):
        raise SetupError(f"{base} is no http or https address.")
    if not ((key := os.environ.get(_KEY_VARIABLE, "").strip()).isascii() and key.isprintable()):
        raise SetupError(f"{_KEY_VARIABLE} must hold one key.")
    try:
        request = urllib.request.Request(f"{base}/diagnosis?window_s={window_s}")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urllib.request.urlopen(request, timeout=15) as answer:
            diagnosis = _json_object(answer.read())
    except urllib.error.HTTPError as refusal:
        if refusal.code in (401, 403):
            message = f"{base} wants the key of a tenant that has `operator: true`."
            raise SetupError(f"{message} Put it in the variable {_KEY_VARIABLE}.") from None
        error = _json_object(refusal.read()).get("error")
        if refusal.code != 404 and isinstance(error, dict):
            raise SetupError(f"{base} answered {refusal.code}: {error.get('message')}") from None
        diagnosis = {}
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(f"Can't reach {base}: {getattr(error, 'reason', error)}.") from None
    if not {"summary", "findings"} <= diagnosis.keys():
        raise SetupError(f"{base} gave no diagnosis. Is it a Tokenlift server's address?")
    return diagnosis


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
