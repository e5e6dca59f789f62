"""`tokenlift selftest`, on the tiny shape."""

import json
import subprocess
import sys

import pynvml
import pytest
import torch

from tests.cuda.stand_ins import CountingDevice, without_a_gpu
from tests.gpu_or_interpreter import ON_A_GPU
from tests.servers import ROOT
from tokenlift.cli.main import main
from tokenlift.engine.kv_cache.groups import Group
from tokenlift.engine.speculation.speculator import Speculator
from tokenlift.engine.worker import gpu
from tokenlift.engine.worker.runner import LaunchedStep
from tokenlift.selftest.profile import IDLE, time_by_kernel
from tokenlift.selftest.speed import Speed
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.step import Step


def sections_of(file):
    return json.loads(file.read_text())["sections"]


def with_status(status, sections):
    return {name for name, section in sections.items() if section["status"] == status}


def test_it_runs_from_a_bare_checkout(tmp_path):
    program = f"""if True:
        import runpy, sys
        sys.meta_path[:] = [f for f in sys.meta_path if "tokenlift" not in type(f).__module__]
        sys.path[:0] = {[str(ROOT / "app"), str(ROOT / "kernels")]}
        absent = "ray pydantic yaml transformers safetensors huggingface_hub psutil pynvml xformers"
        sys.modules.update(dict.fromkeys([*absent.split(), "tokenlift_kernels._native"]))
        runpy.run_module("tokenlift", run_name="__main__")
    """
    command = [sys.executable, "-c", program, "selftest", "tiny"]
    output = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert output.endswith("Every kernel passed the check.\n")
    sections = sections_of(*tmp_path.iterdir())
    assert with_status("skipped", sections) == {"parity", "nvml", *["profile"] * (not ON_A_GPU)}
    assert [(row["batch"], row["step_ms"] > 0) for row in sections["decode"]["rows"]] == [
        (1, True),
        (3, True),
    ]
    checked = {(row["op"], row["source"]) for row in sections["other_ops"]["rows"]}
    assert checked > {(op, "triton") for op in ("experts", "recurrent", "decode_attention")}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """With the torch kernels, which the interpreter doesn't slow. Returns the code and sections."""
    monkeypatch.setattr(gpu, "find_device", CountingDevice)
    for section in ("attention_choices", "other_ops"):
        monkeypatch.setattr(f"tokenlift.cli.selftest.{section}", lambda *_: [])
    file = tmp_path / "report.json"
    words = ["selftest", "--kernels", "torch", "--report", str(file)]
    return lambda *more, shape="tiny": (main([*words, shape, *more]), sections_of(file))


@pytest.mark.parametrize(
    "flags", [[], ["--dtype", "bfloat16"], *(["--quantization", one] for one in ("int8", "int4"))]
)
@pytest.mark.parametrize("shape", ["tiny", "tiny-hybrid"])
def test_rounding_alone_raises_no_alarm(run, flags, shape):
    code, sections = run(*flags, shape=shape)
    assert (code, sections["parity"]["status"]) == (0, "passed")


def forget_the_cache(monkeypatch):
    right = Group.take_hit

    def take_other_pages(self, table, *others):
        right(self, table, *others)
        shared, table.pages = table.pages, [self.pool.allocate() for _ in table.pages]
        self.pool.release(shared)

    monkeypatch.setattr(Group, "take_hit", take_other_pages)


def drop_the_masks(monkeypatch):
    monkeypatch.setattr(LaunchedStep, "_masks", lambda _: None)


def draft_nothing(monkeypatch):
    monkeypatch.setattr(Speculator, "extend", lambda *_: 0.0)


@pytest.mark.parametrize(
    ("plant", "case"),
    [
        (forget_the_cache, "cache hit"),
        (drop_the_masks, "grammar"),
        (draft_nothing, "ngram drafts"),
    ],
)
def test_a_fault_that_no_kernel_has_shows_against_transformers(run, monkeypatch, plant, case):
    plant(monkeypatch)
    code, sections = run()
    faulty = [row["case"] for row in sections["parity"]["rows"] if row["fault"]]
    assert code == 1 and faulty[0] == case


def test_the_check_at_start_up_tries_a_step_that_follows_rejected_drafts(run, monkeypatch):
    monkeypatch.setattr(Step, "move_back", lambda *_: None)
    code, sections = run()
    assert code == 1
    assert [row["op"] for row in sections["kernels"]["rows"] if row["fault"]] == ["whole_pass"]


def test_it_goes_on_past_a_failure(run, monkeypatch, capsys):
    def run_out(self):
        raise torch.OutOfMemoryError("no room")
        yield

    monkeypatch.setattr(Speed, "prefill", run_out)
    code, sections = run()
    assert (code, with_status("failed", sections)) == (1, {"prefill"})
    assert "run_out" in sections["prefill"]["trace"] and sections["saturated"]["rows"]
    assert "These sections failed: prefill." in capsys.readouterr().err


def test_a_check_that_cannot_go_on_leaves_its_verdicts(run, monkeypatch):
    monkeypatch.setattr(CudaBackend, "record", None)
    code, sections = run()
    assert (code, list(sections)) == (1, ["kernels"])
    assert [row["op"] for row in sections["kernels"]["rows"] if row["fault"]] == ["whole_pass"]


@without_a_gpu
def test_the_sections_that_need_a_gpu_run_on_its_stand_ins(run, monkeypatch):
    def refuse(uuid):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def count_steps(name, steps):
        return [{"load": name, "steps": len(list(steps))}]

    monkeypatch.setattr(CountingDevice, "uuid", "MIG-0")
    monkeypatch.setattr("tokenlift.selftest.speed.nvml_device", refuse)
    monkeypatch.setattr("tokenlift.selftest.speed.profile", count_steps)
    code, sections = run()
    assert (code, with_status("skipped", sections)) == (0, {"nvml"})
    assert [row["steps"] > 0 for row in sections["profile"]["rows"]] == [True] * 4


def test_it_overwrites_no_file(run, tmp_path, capsys):
    (tmp_path / "report.json").write_text('{"sections": "mine"}')
    assert run() == (1, "mine") and "Name another --report" in capsys.readouterr().err


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    spans = [(0, 10, "a"), (2, 13, "b"), (15, 16, "a"), (3, 9, "c")]
    assert time_by_kernel(spans) == {"a": 11, "b": 3, "c": 0, IDLE: 2}
