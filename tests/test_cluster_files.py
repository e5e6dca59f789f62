"""The files in cluster/ are valid. That doesn't prove that a real cluster starts from them."""

import json
import os
import re
import runpy
import shlex
import subprocess
import tomllib
from importlib import metadata
from pathlib import PurePosixPath
from unittest import mock

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.servers import ROOT
from tokenlift.cli.config_file import default_text, serve_mode
from tokenlift.cli.main import _parser
from tokenlift.config.settings import parse_settings
from tokenlift.deployments.config_checks import tokenlift_args

SCHEMA = ROOT.parent / "shared/data/rayservice-v1-schema.json"


def load(name):
    return {one.get("kind"): one for one in yaml.safe_load_all((ROOT / name).read_text())}


RAY_SERVICE, ONE_POD = load("cluster/rayservice.yaml"), load("cluster/deployment.yaml")
REDIS = load("cluster/redis.yaml")
RAY_UP = load("cluster/ray_up.yaml")[None]
CLUSTER = RAY_SERVICE["RayService"]["spec"]["rayClusterConfig"]
GROUPS = {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
FRONTS = ["front-a", "front-b"]
PODS = {
    "head": CLUSTER["headGroupSpec"]["template"],
    **{name: group["template"] for name, group in GROUPS.items()},
    "one pod": ONE_POD["Deployment"]["spec"]["template"],
}
CONFIGS = {
    "RayService": yaml.safe_load(RAY_SERVICE["RayService"]["spec"]["serveConfigV2"]),
    "one pod": yaml.safe_load(ONE_POD["ConfigMap"]["data"]["serve_config.yaml"]),
    "ray up": load("cluster/serve_config.yaml")[None],
    "70B": load("cluster/serve_70b.yaml")[None],
}


def closed(schema):
    """Kubernetes drops a key that it doesn't know, so its schemas let a misspelled one pass."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return {"additionalProperties": False, **inner} if "properties" in schema else inner


@pytest.fixture(scope="module")
def schema():
    if not SCHEMA.exists():
        pytest.skip("KubeRay's schema is not here")
    return closed(json.loads(SCHEMA.read_text()))["properties"]["spec"]


def test_the_rayservice_meets_kuberays_schema(schema):
    spec = RAY_SERVICE["RayService"]["spec"]
    jsonschema.Draft4Validator(schema).validate(spec)
    assert not jsonschema.Draft4Validator(schema).is_valid({**spec, "serveConfigV3": ""})


def test_the_other_pods_meet_the_schema_of_a_pod(schema):
    head = schema["properties"]["rayClusterConfig"]["properties"]["headGroupSpec"]
    for pod in (PODS["one pod"], REDIS["StatefulSet"]["spec"]["template"]):
        jsonschema.Draft4Validator(head["properties"]["template"]).validate(pod)


def test_ray_accepts_the_ray_up_file():
    validate_config(prepare_config(RAY_UP))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_settings_are_valid(name, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    (args,) = tokenlift_args(CONFIGS[name])
    assert args["engine"]["device"] == "cuda"
    assert parse_settings(args).tenants
    assert serve_mode(CONFIGS[name]) == serve_mode(load("serve_config.yaml")[None])


def test_each_cluster_may_grow_as_far_as_its_decoders():
    for name, num_nodes in (
        ("RayService", GROUPS["gpu"]["maxReplicas"]),
        ("ray up", RAY_UP["available_node_types"]["gpu"]["max_workers"]),
    ):
        assert CONFIGS[name]["applications"][0]["args"]["autoscaling"]["max_replicas"] == num_nodes


@pytest.mark.parametrize("name", PODS)
def test_each_pod_has_weights_shared_memory_the_hub_token_and_probes(name):
    (container,) = PODS[name]["spec"]["containers"]
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    assert {"/weights", "/dev/shm", "/keys"} <= set(mounts)
    assert set(mounts.values()) == {volume["name"] for volume in PODS[name]["spec"]["volumes"]}
    assert "HF_TOKEN" in {variable["name"] for variable in container["env"]}
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= set(container)


@pytest.mark.parametrize("pod", [*FRONTS, "one pod"])
def test_the_request_log_is_on_a_volume_that_outlives_its_pod(pod):
    config = "RayService" if pod in FRONTS else pod
    folder = PurePosixPath(CONFIGS[config]["applications"][0]["args"]["request_log"]["folder"])
    mounts = PODS[pod]["spec"]["containers"][0]["volumeMounts"]
    (name,) = (mount["name"] for mount in mounts if folder.is_relative_to(mount["mountPath"]))
    (volume,) = (volume for volume in PODS[pod]["spec"]["volumes"] if volume["name"] == name)
    assert "persistentVolumeClaim" in volume


def test_every_claim_binds_on_a_default_storage_class_and_holds_a_70b_model():
    for name in ("rayservice.yaml", "deployment.yaml"):
        assert "ReadWriteMany" not in (ROOT / "cluster" / name).read_text()
    own = next(one for one in PODS["gpu"]["spec"]["volumes"] if one["name"] == "weights")
    kept = yaml.safe_load((ROOT / "cluster/deployment.yaml").read_text().split("---")[1])
    for claim in (own["ephemeral"]["volumeClaimTemplate"], kept):
        assert int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) > 150


def test_two_pods_on_different_nodes_never_need_one_claim():
    assert ONE_POD["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    owners = [
        (name, volume["persistentVolumeClaim"]["claimName"])
        for name in ("head", *GROUPS)
        for volume in PODS[name]["spec"]["volumes"]
        if "persistentVolumeClaim" in volume
    ]
    assert owners == [(name, f"tokenlift-{name}") for name in FRONTS]
    for name in FRONTS:
        rules = PODS[name]["spec"]["affinity"]["podAffinity"]
        (rule,) = rules["requiredDuringSchedulingIgnoredDuringExecution"]
        assert rule["labelSelector"]["matchLabels"] == PODS[name]["metadata"]["labels"]


def test_the_ingresses_run_on_pods_that_are_never_scaled_away_or_evicted_together():
    ingress = CONFIGS["RayService"]["applications"][0]["args"]["ingress"]
    budget = RAY_SERVICE["PodDisruptionBudget"]["spec"]
    assert ingress["replicas"] == len(FRONTS) > budget["minAvailable"] > 0
    for name in FRONTS:
        assert GROUPS[name]["minReplicas"] == 1
        (resources,) = shlex.split(GROUPS[name]["rayStartParams"]["resources"])
        assert ingress["node_resource"] in json.loads(resources)
        assert budget["selector"]["matchLabels"].items() <= PODS[name]["metadata"]["labels"].items()


def test_the_head_keeps_its_state_in_the_redis_of_the_other_file():
    options, service = CLUSTER["gcsFaultToleranceOptions"], REDIS["Service"]
    pod = REDIS["StatefulSet"]["spec"]["template"]
    (port,), (password,) = service["spec"]["ports"], pod["spec"]["containers"][0]["env"]
    assert options["redisAddress"] == f"{service['metadata']['name']}:{port['port']}"
    assert options["redisPassword"]["valueFrom"] == password["valueFrom"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]


def test_the_containers_are_shown_their_gpus():
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    assert "NVIDIA_VISIBLE_DEVICES=all" in dockerfile
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in dockerfile
    assert "--gpus all" in RAY_UP["docker"]["worker_run_options"]
    assert all("ImageId" in one["node_config"] for one in RAY_UP["available_node_types"].values())


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("node", ["head", "worker"])
def test_ray_up_starts_ray_only_where_none_runs(node, is_running):
    stand_ins = f"wget() {{ {str(is_running).lower()}; }}; ray() {{ echo $1; }}; "
    script = stand_ins + RAY_UP[f"{node}_start_ray_commands"][0]
    assert subprocess.check_output(["bash", "-c", script], text=True) == "start\n" * (
        not is_running
    )


def test_no_torch_is_admitted_whose_triton_is_untried():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (one for one in map(Requirement, project["dependencies"]) if one.name == "torch")
    assert "2.13.0" in torch.specifier and "2.14.0" not in torch.specifier


def test_the_images_own_command_starts_with_a_key(tmp_path):
    dockerfile = (ROOT / "cluster/Dockerfile").read_text().replace("\\\n", "")
    (edit,) = re.findall(r"^RUN tokenlift init && sed -i (.*)", dockerfile, re.MULTILINE)
    (tmp_path / "serve_config.yaml").write_text(default_text())
    edited = subprocess.check_output(["sed", *shlex.split(edit)], cwd=tmp_path)
    (args,) = tokenlift_args(yaml.safe_load(edited))
    assert [one.api_key_env for one in parse_settings(args).tenants] == ["TOKENLIFT_SERVER_KEY"]
    command = json.loads(dockerfile.rpartition("\nCMD ")[2])
    assert _parser().parse_args(command[1:]).config.name == "serve_config.yaml"


def test_the_local_cluster_turns_usage_reports_off_before_it_starts_ray(monkeypatch):
    def start_ray(*_, **__):
        raise InterruptedError(os.environ.get("RAY_USAGE_STATS_ENABLED"))

    main = runpy.run_path(str(ROOT / "cluster/local.py"))["main"]
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("subprocess.run", start_ray)
    with mock.patch.dict(os.environ), pytest.raises(InterruptedError, match=r"^0$"):
        main(ROOT / "serve_config.yaml", workers=1, cpus=1, idle=1)


def test_the_one_pod_has_time_to_stop():
    pod = PODS["one pod"]["spec"]
    grace_s = _parser().parse_args(pod["containers"][0]["command"][1:]).grace
    assert pod["terminationGracePeriodSeconds"] > grace_s + 30


def test_the_versions_are_those_of_this_release():
    images = {pod["spec"]["containers"][0]["image"] for pod in PODS.values()}
    assert images | {RAY_UP["docker"]["image"]} == {f"tokenlift:{metadata.version('tokenlift')}"}
    assert CLUSTER["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]


def test_the_image_copies_all_that_the_wheel_is_built_from():
    lines = re.findall(r"^COPY (.*)", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    copied = {source for line in lines for source in shlex.split(line)[:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    roots = {path.split("/")[0] for path in project["tool"]["scikit-build"]["wheel"]["packages"]}
    assert copied == {"pyproject.toml", "CMakeLists.txt", project["project"]["readme"], *roots}
