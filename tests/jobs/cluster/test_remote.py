"""Commands on their way to a cluster, and the RayJobs that carry them."""

import shlex
from importlib import metadata

import pytest
import yaml

import cbm_jobs
from cbm_core import UserError
from cbm_jobs.cluster.manifest_checks import check_manifest
from cbm_jobs.cluster.remote_command import remote_command
from cbm_jobs.sweeps.grid import load_grid
from cbm_jobs.sweeps.trials import expand_grid

PLACES = "--data s3://lab/data --out s3://lab/run"


def rendered(command, **options):
    return cbm_jobs.render_ray_job(shlex.split(command), "image:1", **options)


@pytest.mark.parametrize(
    ("command", "nodes", "added"),
    [
        ("train tram", {"nodes": 2, "gpus": 4}, "--workers 8 --gpus-per-worker 1 --cpus-per-worker 8"),
        ("train tram --workers 3", {"nodes": 3, "gpus": 0, "cpus": 6}, "--gpus-per-worker 0 --cpus-per-worker 6"),
        ("sweep cub", {"nodes": 2, "gpus": 2}, "--gpus-per-worker 1 --cpus-per-worker 8 --parallel 4"),
        ("sweep cub --gpus-per-worker 0.25", {"nodes": 3}, "--cpus-per-worker 2 --parallel 12"),
        ("sweep cub --workers 4", {"nodes": 2, "gpus": 4}, "--gpus-per-worker 1 --cpus-per-worker 8 --parallel 2"),
        ("sweep cub --cpus-per-worker 3", {"nodes": 2, "gpus": 0}, "--gpus-per-worker 0 --parallel 4"),
    ],
)
def test_the_flags_match_the_nodes(command, nodes, added):
    (job,) = rendered(f"{command} {PLACES}", **nodes)
    assert job["spec"]["entrypoint"] == f"python -m cbm_jobs {command} {PLACES} {added}"
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    gpus = int(container["resources"]["limits"].get("nvidia.com/gpu", 0))
    assert group["maxReplicas"] == nodes["nodes"]
    assert gpus == nodes.get("gpus", 1)
    assert container["image"] == "image:1"
    assert job["spec"]["rayClusterSpec"]["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]


@pytest.mark.parametrize(("nodes", "added"), [(1, ""), (3, " --workers 3 --cpus-per-worker 8")])
def test_packing_from_a_bucket_gets_a_worker_for_each_node_and_no_gpu(nodes, added):
    command = "pack table s3://lab/labels.csv --root gs://lab/images --image image --label label --out s3://lab/data"
    (job,) = rendered(command, nodes=nodes)
    assert job["spec"]["entrypoint"] == f"python -m cbm_jobs {command}{added}"
    pods = [group["template"]["spec"] for group in job["spec"]["rayClusterSpec"]["workerGroupSpecs"]]
    gpus = [int(pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0)) for pod in pods]
    assert gpus == ([0] if nodes > 1 else [])
    assert remote_command(command.split(), folder=".").read == []
    with pytest.raises(UserError, match="relative to a folder on this machine"):
        rendered(command.replace("gs://lab/", ""))


def test_a_grid_travels_with_its_recipes_and_overrides(tmp_path):
    (tmp_path / "mine.yaml").write_text("method: {name: joint}\noptimizer: {lr: 1e-2}\n")
    files, job = rendered(f"sweep concept-weight {PLACES} 'recipe=[{tmp_path}/mine.yaml,multitask]' epochs=2")
    assert job["spec"]["entrypoint"].startswith(f"python -m cbm_jobs sweep /etc/cbm/grid.yml {PLACES} --gpus")
    (there := tmp_path / "there").mkdir()
    for name, text in files["data"].items():
        (there / name).write_text(text)
    here = load_grid("concept-weight", {"recipe": [tmp_path / "mine.yaml", "multitask"], "epochs": 2})
    assert expand_grid(load_grid(there / "grid.yml", {})) == expand_grid(here)


def test_the_printed_job_keeps_each_argument_whole(cbm):
    words = ["train", "joint", *PLACES.split(), "method.hidden=[50, 50]"]
    job = yaml.safe_load(cbm("k8s", "render", "--image", "image:1", "--", *words).stdout)
    assert shlex.split(job["spec"]["entrypoint"])[3:10] == words


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (f"trian tram {PLACES}", {}, "Did you mean 'train'"),
        ("ui", {}, "can run on a cluster"),
        ("train tram --data s3://lab/data", {}, "--out"),
        (f"train tram {PLACES} epoch=1", {}, "Did you mean 'epochs'"),
        (f"train tram {PLACES} --workers 3", {"nodes": 2}, "call for --workers 2"),
        (f"train tram {PLACES} --min-workers 4", {"nodes": 2}, "there are 2 workers"),
        ("pack webdataset s3://lab/shards --out s3://lab/data --classes names.txt", {}, "relative to a folder"),
        ("inspect s3:/lab/data", {}, "not quite a URL"),
        (f"sweep cub {PLACES} --workers 3", {"nodes": 2}, "One trial needs more"),
        ("train tram --data data --out s3://lab/run", {}, "relative to a folder on this machine"),
        ("compare s3://lab/a /home/me/b", {"claim": "shared:/shared"}, "would not have /home/me/b"),
        ("inspect s3://me:secret@lab/data", {}, "holds a password"),
        (f"train tram {PLACES}", {"name": "x" * 48}, "at most 47"),
        (f"train tram {PLACES}", {"nodes": 0}, "--nodes must be at least 1"),
    ],
)
def test_a_mistake_is_found_before_anything_is_sent(command, options, message):
    with pytest.raises(UserError, match=message):
        rendered(command, **options)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("minReplicas: 0", "minReplicas: 2", "minReplicas"),
        ("K8sJobMode", "JobMode", "submissionMode"),
        ("ray-worker", "Ray_Worker", "name for a container"),
        ("rayVersion", "version", "rayVersion"),
        ("mode: token", "mode: disabled", "must be token"),
    ],
)
def test_our_checks_find_what_kubernetes_accepts(right, wrong, message):
    (job,) = rendered(f"train tram {PLACES}")
    with pytest.raises(UserError, match=message):
        check_manifest(yaml.safe_load(yaml.safe_dump(job).replace(right, wrong)))


@pytest.mark.parametrize(
    "command",
    [
        "evaluate models:/birds/1 --data s3://lab/data",
        "compare models:/birds@champion runs:/0123abcd/model",
        "pack webdataset s3://lab/shards --out s3://lab/data --classes imagenet",
    ],
)
def test_an_mlflow_address_or_a_built_in_name_is_not_a_path(command):
    remote = remote_command(command.split(), folder=".")
    assert remote.read == []
    assert remote.words == command.split()


def test_a_job_must_say_whether_it_wants_gpus():
    with pytest.raises(UserError, match="state --gpus-per-worker"):
        cbm_jobs.submit("http://127.0.0.1:1", ["train", "tram", *PLACES.split()])


@pytest.mark.parametrize("command", ["inspect s3://lab/data", f"train tram {PLACES}"])
def test_rays_autoscaler_can_read_the_cluster_as_the_operator_stores_it(command):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr as derive

    (job,) = rendered(command)
    stored = {key: value for key, value in job["spec"]["rayClusterSpec"].items() if value != []}
    if stored["enableInTreeAutoscaling"]:
        kinds = derive({"metadata": job["metadata"], "spec": stored})["available_node_types"]
        assert kinds["workers"]["resources"].items() >= {"CPU": 8, "GPU": 1}.items()
    assert stored["enableInTreeAutoscaling"] == command.startswith("train")


@pytest.mark.parametrize(("options", "size"), [({}, 40), ({"cache_gb": 200}, 200)])
def test_a_worker_knows_the_size_of_its_caches_volume(options, size):
    pod = rendered(f"train tram {PLACES}", **options)[0]["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]
    assert {"name": "cache", "emptyDir": {"sizeLimit": f"{size}Gi"}} in pod["spec"]["volumes"]
    assert {"name": "CBM_CACHE_VOLUME_GB", "value": str(size)} in pod["spec"]["containers"][0]["env"]
