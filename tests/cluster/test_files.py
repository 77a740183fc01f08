"""What can be checked in cluster/ without the services that its files are for."""

import configparser
import json
import re
import shlex
import subprocess
import sys
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

import pytest
import typer.main
import yaml
from support.episodes import write_corpus

import rollmill
from rollmill.cli.app import app
from rollmill.operators.options import document
from rollmill.pipelines.jobfile import steps

ROOT = Path(__file__).parents[2]
FILES = sorted(file for file in (ROOT / "cluster").rglob("*") if file.is_file() and file.suffix != ".pyc")


def each(*patterns):
    files = [file for pattern in patterns for file in sorted((ROOT / "cluster").glob(pattern))]
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: file.name)


def parse_job(file, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return steps.parse(document.read(file), {})


@each("jobs/*.yaml")
def test_a_job_file_fits_the_model_with_the_variables_that_its_first_line_sets(file, monkeypatch):
    variables = dict(re.findall(r"(\w+)=(\S+)", file.read_text().partition("\n")[0]))

    assert {step.options["url"] for step in parse_job(file, variables, monkeypatch).steps} == {variables["CORPUS"]}


@each("*/*.sh", "*/*.sbatch")
def test_a_script_passes_shellcheck(file):
    subprocess.run([Path(sys.executable).with_name("shellcheck"), file], check=True)


@each("launcher/*.yaml")
def test_a_launcher_file_fits_rays_schema(file):
    import jsonschema
    import ray

    schema = json.loads(Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load(file.read_text()), schema)


@each("kuberay/*.yaml")
def test_a_kuberay_file_gives_its_job_what_that_needs(file, monkeypatch):
    spec = yaml.safe_load(file.read_text())["spec"]
    spec = spec.get("jobTemplate", spec)
    cluster = spec["rayClusterSpec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    head, *workers = (group["template"]["spec"]["containers"][0] for group in groups)
    job = ROOT / "cluster" / shlex.split(spec["entrypoint"])[2].removeprefix("/home/rollmill/")

    variables = {variable["name"]: variable["value"] for variable in head["env"]}
    assert parse_job(job, variables, monkeypatch).steps
    # Ray's autoscaler starts GPU nodes for their cores, once the others are full.
    assert {"nvidia.com/gpu" in each["resources"]["limits"] for each in workers} == {"GPUS_PER_WORKER" in variables}
    assert spec["backoffLimit"] == 0
    assert {each["image"].rpartition(":")[2] for each in (head, *workers)} == {metadata.version("rollmill")}
    assert cluster["authOptions"] == {"mode": "token"}
    assert spec.get("submissionMode") == "HTTPMode" or not set(spec["entrypoint"]) & set("|&;$")


@each("one-machine/*.service", "one-machine/*.timer")
def test_a_systemd_unit_has_its_sections(file):
    (unit := configparser.ConfigParser()).read(file)

    assert {"Unit", file.suffix[1:].title()} <= set(unit.sections())


def test_every_rollmill_command_in_them_is_one_that_the_command_line_takes():
    commands = typer.main.get_command(app).commands
    found = [
        line
        for file in FILES
        for line in re.findall(rf"rollmill ((?:{'|'.join(commands)}) [^>|\n]*)", file.read_text())
    ]

    assert len(found) > 15
    for line in found:
        name, *arguments = shlex.split(line.rstrip("\\&"))
        commands[name].make_context(name, arguments)


def test_every_file_of_the_project_that_they_name_exists():
    named = {name.rstrip(".") for file in FILES for name in re.findall(r"cluster/[\w./*-]+", file.read_text())}
    copied = re.findall(r"(?m)^COPY (.*) \S+$", (ROOT / "cluster/Dockerfile").read_text())

    assert [name for name in [*named, *" ".join(copied).split()] if not any(ROOT.glob(name))] == []


def test_the_nightly_job_needs_no_more_than_the_bucket_policy_allows(minio, bucket, proxy, monkeypatch):
    write_corpus(f"{bucket}/uploads/robot", shard_size=1)
    for name, value in {"SOURCE": f"{bucket}/uploads", "CORPUS": f"{bucket}/corpus"}.items():
        monkeypatch.setenv(name, value)
    proxy.requests.clear()
    rollmill.run(ROOT / "cluster/jobs/nightly.yaml", workers=0)
    rollmill.delete(f"{bucket}/corpus", "true")
    rollmill.optimize(f"{bucket}/corpus", workers=0)
    assert rollmill.gc(f"{bucket}/corpus", older_than=0, force=True)["status"] == "done"

    policy = json.loads((ROOT / "cluster/bucket/policy.json").read_text())
    allowed = [(action, arn[13:]) for s in policy["Statement"] for action in s["Action"] for arn in s["Resource"]]
    actions = {"GET": "GetObject", "HEAD": "GetObject", "PUT": "PutObject", "DELETE": "DeleteObject", "POST": "?"}
    asked = set()
    for request in proxy.requests:
        path = request.path.partition("?")[0].strip("/").replace(bucket.removeprefix("s3://"), "lab")
        asked.add((f"s3:{'ListBucket' if (path, request.method) == ('lab', 'GET') else actions[request.method]}", path))

    assert any(action == "s3:DeleteObject" and "/shards/" in path for action, path in asked)
    assert [(a, path) for a, path in asked if not any(a == b and fnmatch(path, arn) for b, arn in allowed)] == []


def test_the_lifecycle_rule_is_one_that_s3_takes():
    from botocore.session import get_session
    from botocore.validate import validate_parameters

    shape = get_session().get_service_model("s3").shape_for("BucketLifecycleConfiguration")
    validate_parameters(json.loads((ROOT / "cluster/bucket/lifecycle.json").read_text()), shape)
