"""Packing images and tables that lie in a bucket. The data set and the errors are those of a local copy."""

import shutil
import threading
import uuid

import pytest

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.storage.files import to_location, write_text
from cbm_core.storage.object_path import ObjectPath
from cbm_core.storage.object_store import map_requests
from cbm_shards.format.dataset import Dataset
from small_packing import files_of, pack_toy

TABLE = {"image": "image", "label": "label", **toy.ROLES}


def uploaded(folder, scheme="s3"):
    """Copy `folder` to a new one in a bucket, and return that."""
    copy = to_location(f"{scheme}://lab/{uuid.uuid4().hex[:8]}/{folder.name}")
    map_requests(lambda name: (copy / name).upload(folder / name), files_of(folder), at_once=4)
    return copy


@pytest.fixture
def source(data, tmp_path):
    return shutil.copytree(data.parent / "source", tmp_path / "source")


@pytest.fixture
def classes(tmp_path):
    """A folder of classes, with a copy, an image without an extension, hidden files and a table of concepts."""
    top = tmp_path / "classes"
    labels = [toy.CLASSES[number % 3] for number in range(30)]
    toy.write_table(top, [{"image": f"{label}/é {n}+.png", "label": label} for n, label in enumerate(labels)])
    shutil.copy(top / "red/é 0+.png", top / "red/again.png")
    (top / "red/é 3+.png").rename(top / "red/no-extension")
    shutil.copytree(top / "blue", top / ".hidden")
    (top / "concepts.csv").write_text("class,is_warm\nred,1\ngreen,0\nblue,0\n")
    return top


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_folder_gives_the_files_and_messages_of_a_local_copy(request, scheme, classes, tmp_path, capsys):
    request.getfixturevalue(scheme)
    results = []
    for top, out in ((classes, tmp_path / "local"), (uploaded(classes, scheme), tmp_path / "remote")):
        cbm_jobs.pack_folder(str(top), out, class_concepts=str(top / "concepts.csv"))
        results.append((files_of(out), capsys.readouterr().err.replace(str(top), "TOP")))
    assert results[0] == results[1]
    assert sum(split.images for split in Dataset(tmp_path / "remote").manifest.splits.values()) == 31
    assert "Copies of an image stay in one split" in results[1][1]


def test_a_table_may_name_its_images_by_url_in_another_spelling_or_by_an_old_path(s3, source, tmp_path):
    cbm_jobs.pack_table(source / "labels.csv", tmp_path / "local", **TABLE)
    top = uploaded(source)
    text = (source / "labels.csv").read_text().replace("\ntrain/", f"\n{top}/train/").replace("\nval/", "\nVAL/")
    (source / "labels.csv").write_text(text.replace("\ntest/", "\n/old/machine/test/"))
    cbm_jobs.pack_table(source / "labels.csv", tmp_path / "remote", root=str(top), **TABLE)
    assert files_of(tmp_path / "remote") == files_of(tmp_path / "local")


def test_imagenet_in_class_folders(s3, tmp_path):
    rows = [
        {"image": f"{part}/{synset}/{part}.JPEG"} for part in ("train", "val") for synset in ("n01440764", "n01443537")
    ]
    toy.write_table(tmp_path / "source", rows)
    cbm_jobs.pack_imagenet(tmp_path / "source", tmp_path / "local")
    cbm_jobs.pack_imagenet(top := uploaded(tmp_path / "source"), tmp_path / "remote")
    assert files_of(tmp_path / "remote") == files_of(tmp_path / "local")
    write_text(top / "ILSVRC2012_img_train.tar", "")
    with pytest.raises(UserError, match="is a tar file in a bucket"):
        cbm_jobs.pack_imagenet(top, tmp_path / "other")


@pytest.mark.parametrize(
    ("fault", "text"), [("missing", "No such image file"), ("cut", "1 of 73 images cannot be read")]
)
def test_a_bad_image_gets_the_error_of_a_local_one(s3, source, tmp_path, fault, text):
    image = source / "train/2.jpg"
    if fault == "missing":
        image.unlink()
    else:
        image.write_bytes(image.read_bytes()[:-150])
    messages = set()
    for top in (source, uploaded(source)):
        with pytest.raises(UserError, match=text) as refusal:
            cbm_jobs.pack_table(str(top / "labels.csv"), tmp_path / "out", **TABLE)
        messages.add(str(refusal.value).replace(str(top), "TOP"))
    assert len(messages) == 1
    cbm_jobs.pack_table(top / "labels.csv", tmp_path / "out", **TABLE, skip_bad_images=True)
    assert "train/2.jpg" in (tmp_path / "out/skipped.csv").read_text()


def test_an_object_that_no_path_can_name_is_not_left_out_silently(s3, classes, tmp_path, monkeypatch):
    top = uploaded(classes)
    entries = top.store.entries

    def with_two_slashes(path, prefix, *options):  # as Amazon would list red//1.png
        return [*entries(path, prefix, *options), *([(prefix.rstrip("/"), None)] if prefix.endswith("red/") else [])]

    monkeypatch.setattr(top.store, "entries", with_two_slashes)
    with pytest.raises(UserError, match=f"Some keys in {top}/red have //"):
        cbm_jobs.pack_folder(top, tmp_path / "out")


def test_a_wrong_url_or_missing_credentials_are_named_and_skip_no_image(s3, source, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="s3://lab/nothing is not a folder"):
        cbm_jobs.pack_folder("s3://lab/nothing", tmp_path / "out")
    with pytest.raises(UserError, match=r"s3://lab/nothing\.csv is not a file"):
        cbm_jobs.pack_table("s3://lab/nothing.csv", tmp_path / "out", **TABLE)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UserError, match="needs credentials"):
        cbm_jobs.pack_table(source / "labels.csv", tmp_path / "out", root="s3://lab/a", **TABLE, skip_bad_images=True)
    assert not (tmp_path / "out").exists()


def test_many_images_are_requested_at_once_and_a_bucket_resumes(s3, data, source, out, monkeypatch):
    monkeypatch.setattr("cbm_core.storage.locks.LEASE_SECONDS", 3)
    monkeypatch.setattr("cbm_core.storage.locks.RENEWAL_SECONDS", 0.5)
    top = uploaded(source)
    reads = []
    together = threading.Barrier(10, timeout=30)
    read_bytes = ObjectPath.read_bytes

    def watched(path, *span):
        if path.name.endswith(("png", "jpg")):
            reads.append(path)
            if (number := len(reads)) <= 10:
                together.wait()
            elif number > 73 + 20 and not together.broken:
                raise KeyboardInterrupt
        return read_bytes(path, *span)

    monkeypatch.setattr(ObjectPath, "read_bytes", watched)
    with pytest.raises(KeyboardInterrupt):
        pack_toy(top / "labels.csv", out)
    with pytest.raises(UserError, match="did not finish"):
        Dataset(out)
    together.abort()
    before = len(reads)
    pack_toy(top / "labels.csv", out)
    assert len(reads) - before == 73 - 20
    assert files_of(out) == files_of(data)


def test_two_ray_workers_pack_from_a_bucket_to_a_bucket_what_one_packs_on_disk(s3, classes, out, tmp_path, cbm_here):
    cbm_jobs.pack_folder(classes, tmp_path / "local")
    result = cbm_here("pack", "folder", uploaded(classes), "--out", out, "--workers", 2)
    assert result.returncode == 0, result.stderr
    assert files_of(out) == files_of(tmp_path / "local")
