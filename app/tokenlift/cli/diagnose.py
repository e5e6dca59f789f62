"""`tokenlift diagnose`: asks a running server what is wrong."""

import http.client
import json
import shutil
import textwrap
import urllib.error
import urllib.request
from typing import Any

from tokenlift.bench.access import KEY_VARIABLE, base_url, lone_keys
from tokenlift.protocol.errors import SetupError

_UNWELL = 3  # the exit status; 1 and 2 are for errors


def diagnose(url: str, window: int) -> None:
    diagnosis = _ask(base_url(url), window)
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
    keys = lone_keys({})
    headers = {"Authorization": f"Bearer {key}"} if (key := keys.of("")) else {}
    try:
        request = urllib.request.Request(f"{base}/diagnosis?window_s={window_s}", headers=headers)
        with _opener().open(request, timeout=15) as answer:
            diagnosis = _json_object(answer.read())
    except urllib.error.HTTPError as refusal:
        error = _json_object(refusal.read()).get("error")
        error = error if isinstance(error, dict) else {}
        if refusal.code == 401 or error.get("code") == "not_an_operator":
            message = f"{base} wants the key of a tenant that has `operator: true`."
            raise SetupError(f"{message} Put it in the variable {KEY_VARIABLE}.") from None
        if 300 <= refusal.code < 400:
            message = f"{base} redirects to {refusal.headers['Location']}, which gets no key."
            raise SetupError(f"{keys.hide_in(message)} If it should, give its address.") from None
        if refusal.code != 404 and error:
            message = keys.hide_in(str(error.get("message")))
            raise SetupError(f"{base} answered {refusal.code}: {message}") from None
        diagnosis = {}
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(f"Can't reach {base}: {getattr(error, 'reason', error)}.") from None
    if not {"summary", "findings"} <= diagnosis.keys():
        raise SetupError(f"{base} gave no diagnosis. Is it a Tokenlift server's address?")
    return diagnosis


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _opener() -> urllib.request.OpenerDirector:
    """Only the host that was named may see the key. A proxy can't read an https tunnel."""
    proxies = {name: url for name, url in urllib.request.getproxies().items() if name == "https"}
    return urllib.request.build_opener(urllib.request.ProxyHandler(proxies), _NoRedirects)


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
