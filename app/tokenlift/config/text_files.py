"""The settings that hold text, or name a file that holds it."""

from pathlib import Path

from tokenlift.config.settings import SafetySettings
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Ban


def operators_ban(settings: SafetySettings) -> Ban | None:
    phrases = settings.banned_phrases
    if isinstance(phrases, str):
        try:
            text = Path(phrases).read_text(encoding="utf-8-sig")
            if "\0" in text:
                raise ValueError("it is not UTF-8 text")
        except (OSError, ValueError) as error:
            raise SetupError(
                f"safety.banned_phrases is no list, and no file that can be read: {error}"
            ) from None
        phrases = tuple(line for line in text.splitlines() if line.strip())
    return Ban(phrases, settings.whole_words) if phrases else None


def read_template_setting(setting: str | None) -> str | None:
    """`model.chat_template` is a template, or the name of a file that holds one."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"model.chat_template is no template and no file: {error}") from None
