"""record.json. A field may be added, with a default; any other change needs a new version."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tokenlift.bench.figures import Figures
from tokenlift.bench.result import Outcome
from tokenlift.config.files import read_text
from tokenlift.protocol.errors import SetupError

VERSION = 1


class RequestRecord(BaseModel):
    """One request. Times are in seconds, from the start of the run and then from `sent_s`."""

    sent_s: float
    ttft_s: float | None
    total_s: float | None
    outcome: Outcome
    prompt_tokens: int
    output_tokens: int
    tenant: str


class WarmUp(BaseModel):
    requests: int = 0
    is_stable: bool = False


class Step(Figures):
    """One of several runs, or a part of one."""

    name: str
    passes: bool | None = None
    detail: str = ""


class Quality(BaseModel):
    material: str  # a digest of the text and the task
    perplexity: float | Literal["unknown"]
    scored_tokens: int
    accuracy: float
    max_perplexity_rise_percent: float | None = None
    max_accuracy_drop_points: float | None = None


class Record(Figures):
    """Its own figures are those of the run that the conclusion is about."""

    version: int = VERSION
    kind: Literal["run", "capacity", "sweep", "context", "quality"] = "run"
    started_at: datetime
    bench_version: str
    url: str
    server: dict[str, Any]
    workload: dict[str, Any]
    cache: Literal["cold", "warm", "as found"]
    warm_up: WarmUp
    utilization: float | Literal["unknown"]
    errors: dict[str, int]
    warnings: list[str]
    conclusion: str = ""
    passes: bool | None = None
    chosen: dict[str, Any] = Field(default_factory=dict)  # `capacity`'s load, `sweep`'s settings
    quality: Quality | None = None
    groups: dict[str, Figures] = Field(default_factory=dict)
    steps: list[Step] = Field(default_factory=list)
    lines: list[RequestRecord]

    def as_step(self, name: str, passes: bool | None = None, detail: str = "") -> Step:
        return step_of(self, name, passes, detail)


def step_of(figures: Figures, name: str, passes: bool | None = None, detail: str = "") -> Step:
    values = {field: getattr(figures, field) for field in Figures.model_fields}
    return Step(**values, name=name, passes=passes, detail=detail)


def read_record(path: Path) -> Record:
    """From the file, or from the folder that holds it."""
    file = path / "record.json" if path.is_dir() else path
    try:
        values = json.loads(read_text(file))
        if (version := values["version"]) > VERSION:
            raise SetupError(f"{file} has version {version} of the format: upgrade Tokenlift.")
        return Record.model_validate(values)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise SetupError(f"{file} is a damaged record: {field} is missing or wrong.") from None
    except (ValueError, TypeError, KeyError):
        raise SetupError(f"{file} is not a record that `tokenlift bench` wrote.") from None
