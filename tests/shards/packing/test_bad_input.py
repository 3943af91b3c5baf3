"""Images that cannot be used, the stated limits, and the index under any mix of images."""

import csv
import io
import tarfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import toy
from cbm_core import UserError
from cbm_core.config_parsing import parse_yaml
from cbm_core.images.validation import validate_image
from cbm_core.images.viewing import UnusableImage
from cbm_jobs import pack_cub, pack_table, pack_webdataset
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.table import TableOptions, import_table

BAD = {"=gone.png": "no such file", "empty.png": "empty", "cut.jpg": "truncated", "pointer.png": "Git LFS"}


def test_bad_images_are_all_named_and_left_out_only_when_asked(tmp_path):
    rows = [{"image": name, "label": n % 2, "split": "train"} for n, name in enumerate(["a.png", *BAD, "b.png"])]
    table = toy.write_table(tmp_path, rows)
    (tmp_path / "empty.png").write_bytes(b"")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-60])
    (tmp_path / "pointer.png").write_text("version https://git-lfs.github.com/spec/v1\n")
    roles = {"image": "image", "label": "label", "split": "split", "quiet": True}
    with pytest.raises(UserError, match=r"(?s)3 of 6 images.*cut.jpg.*empty.png.*pointer.png.*--skip-bad-images"):
        pack_table(table, tmp_path / "data", **roles)
    (tmp_path / "=gone.png").unlink()
    with pytest.raises(UserError, match=r"(?s)row 3 \('=gone.png'\).*empty.png.*cut.jpg.*pointer.png"):
        pack_table(table, tmp_path / "data", **roles)

    pack_table(table, tmp_path / "data", **roles, skip_bad_images=True)
    assert sorted(Dataset(tmp_path / "data").image_names("train").to_pylist()) == ["a.png", "b.png"]
    with (tmp_path / "data/skipped.csv").open() as file:
        listed = list(csv.DictReader(file))
    assert [row["image"] for row in listed] == ["'=gone.png", "empty.png", "cut.jpg", "pointer.png"]
    assert all(reason in row["reason"] for reason, row in zip(BAD.values(), listed, strict=True))


def test_a_class_that_loses_all_its_images_is_named(tmp_path):
    rows = [{"image": f"{name}.png", "label": name, "split": "train"} for name in ("a", "b", "c")]
    table = toy.write_table(tmp_path, rows)
    (tmp_path / "c.png").unlink()
    source = import_table(table, TableOptions("image", "label", split="split", skip_bad_images=True))
    assert source.notes == ("No image is left for these values of label: c.",)


def test_an_image_that_claims_too_many_pixels_is_refused_unread():
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "PNG")
    content = bytearray(buffer.getvalue())
    content[16:24] = (60_000).to_bytes(4, "big") * 2
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4, "big")
    with pytest.raises(UnusableImage, match="over 178,956,970 pixels"):
        validate_image(bytes(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "over 100,000 values"),
        ("a: &a {b: *a}", "contains itself"),
        ("[" * 1000, "nested too deeply"),
    ],
    ids=["aliases", "a cycle", "depth"],
)
def test_yaml_cannot_expand_without_bound(content, message):
    with pytest.raises(UserError, match=message):
        parse_yaml(content, "recipe")


@pytest.mark.parametrize("pack", [pack_cub, pack_webdataset])
def test_an_archive_member_cannot_point_outside(tmp_path, pack):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../escaped.jpg"))
    with pytest.raises(UserError, match="outside"):
        pack(tmp_path / "a.tar", tmp_path / "data")


NAMES = st.text(st.sampled_from("a .é漢я-"), min_size=1, max_size=4).map(lambda middle: f"x{middle}x")
SIDES = st.integers(1, 40)


@settings(max_examples=15)
@given(st.dictionaries(st.tuples(NAMES, NAMES), st.tuples(SIDES, SIDES), min_size=2, max_size=9), st.integers(1, 5))
def test_the_index_leads_to_the_bytes_and_label_of_each_image(tmp_path_factory, files, shard_images):
    folder = tmp_path_factory.mktemp("index")
    sizes = {f"{parent}/{name}.png": size for (parent, name), size in files.items()}
    for name, size in sizes.items():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise(size, 50).save(folder / "source" / name)
    rows = [{"image": name, "label": f"of {name}", "split": "train"} for name in sizes]
    dataset = Dataset(toy.packed(folder, rows, shard_images, split="split"))
    samples, names = dataset.samples("train"), dataset.image_names("train").to_pylist()
    assert sorted(names) == sorted(sizes)
    assert list(zip(*samples.upright_sizes(np.arange(len(names))), strict=True)) == [sizes[name] for name in names]
    for sample, name in enumerate(names):
        assert samples.content(sample) == (folder / "source" / name).read_bytes()
        assert dataset.schema.label.classes[samples.annotations.label[sample]] == f"of {name}"
