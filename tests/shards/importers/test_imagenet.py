"""The ImageNet and WebDataset importers, on generated files in which each image's width tells which it is."""

import gzip
import io
import json
import pickle
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_jobs.data.inspect import write_rows
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.imagenet import import_imagenet

TENCH, SHARK, TISSUE = "n01440764", "n01484850", "n15075141"  # classes 0, 2 and 999
TRAIN = {
    f"{synset}/{synset}_{n}.JPEG": 20 + 4 * at + n for at, synset in enumerate([TENCH, SHARK, TISSUE]) for n in range(4)
}
VAL = {"ILSVRC2012_val_00000001.JPEG": (40, TISSUE), "ILSVRC2012_val_00000002.JPEG": (41, TENCH)}


def picture(width):
    """Return an image file of this width. The widths 20 to 22 are CMYK, greyscale and PNG."""
    mode, kind = {20: ("CMYK", "JPEG"), 21: ("L", "JPEG"), 22: ("RGB", "PNG")}.get(width, ("RGB", "JPEG"))
    Image.new("RGB", (width, 20), (200, 40, 40)).convert(mode).save(content := io.BytesIO(), kind)
    return content.getvalue()


def tar(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def class_folders():
    return {f"train/{name}": picture(width) for name, width in TRAIN.items()}


def official_tars():
    inner = {
        f"{synset}.tar": tar({name[10:]: picture(width) for name, width in TRAIN.items() if name.startswith(synset)})
        for synset in (SHARK, TENCH, TISSUE)
    }
    classes = np.array([(1, TISSUE), (2, SHARK), (3, TENCH)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(meta := io.BytesIO(), {"synsets": classes})
    devkit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n3\n"}
    return {
        "ILSVRC2012_img_train.tar": tar(inner),
        "ILSVRC2012_img_val.tar": tar({name: picture(width) for name, (width, _) in VAL.items()}),
        "ILSVRC2012_devkit_t12.tar.gz": gzip.compress(
            tar({f"ILSVRC2012_devkit_t12/data/{n}": c for n, c in devkit.items()})
        ),
    }


def sorted_val():
    return class_folders() | {f"val/{synset}/{name}": picture(width) for name, (width, synset) in VAL.items()}


def kaggle():
    images = class_folders() | {f"val/{name}": picture(width) for name, (width, _) in VAL.items()}
    solution = [
        "ImageId,PredictionString",
        *(f"{name[:-5]},{synset} 1 2 3 4" for name, (_, synset) in reversed(VAL.items())),
    ]
    return {f"ILSVRC/Data/CLS-LOC/{n}": c for n, c in images.items()} | {
        "LOC_val_solution.csv": "\n".join(solution).encode()
    }


def labels_by_width(data, split):
    samples = Dataset(data).samples(split)
    return dict(zip(samples.index["width"].tolist(), samples.annotations.label.tolist(), strict=True))


def half_unpacked():
    return official_tars() | {f"train/{TENCH}/{TENCH}_0.JPEG": picture(20)}


@pytest.mark.parametrize(
    ("layout", "named"),
    [(official_tars, ""), (half_unpacked, ""), (sorted_val, "train"), (kaggle, ""), (kaggle, "ILSVRC")],
)
def test_every_layout_gives_the_standard_class_numbers(tmp_path, layout, named):
    summary = cbm_jobs.pack_imagenet(write(tmp_path / "source", layout()) / named, tmp_path / "data", quiet=True)
    assert len(summary["classes"]) == 1000
    assert labels_by_width(tmp_path / "data", "train") == {20 + n: [0, 2, 999][n // 4] for n in range(12)}
    assert labels_by_width(tmp_path / "data", "test") == {40: 999, 41: 0}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("imagenet"), sorted_val())
    cbm_jobs.pack_imagenet(root, root / "data", quiet=True)
    return root / "data"


def test_cmyk_greyscale_and_a_png_named_jpeg_keep_their_colours(packed):
    (batch,) = Loader(packed, image_size=8, shuffle=False)
    colours = dict(zip(Dataset(packed).samples("train").index["width"], batch.image[:, :, 4, 4].tolist(), strict=True))
    np.testing.assert_allclose(
        [colours[20], colours[21], colours[22]], [[200, 40, 40], [88] * 3, [200, 40, 40]], atol=3
    )


@pytest.mark.full
def test_cmyk_greyscale_and_a_png_named_jpeg_can_be_relabelled(packed, tmp_path):
    cbm_jobs.relabel(packed, tmp_path / "new", "test_resnet", random_share=0, random_weights=True, quiet=True)
    assert sorted(pd.read_parquet(tmp_path / "new/relabelling/predictions.parquet")["image"]) == sorted(TRAIN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"train/{TENCH}/bad.JPEG": picture(30)[:300]}, f"{TENCH}/bad.JPEG: "),
        ({"train/n09999999/a.JPEG": picture(30)}, "1,000 synsets: n09999999"),
        ({"val/ILSVRC2012_val_00000009.JPEG": picture(30)}, "--val-labels"),
        ({f"train/{SHARK}/ILSVRC2012_val_00000009.JPEG": picture(30)}, "are validation images"),
        ({f"train/{SHARK}.tar": tar({"a.JPEG": bytes(512), "b.JPEG": bytes(512)})[:1024]}, "cut short"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        cbm_jobs.pack_imagenet(write(tmp_path / "source", class_folders() | change), tmp_path / "data")
    assert not (tmp_path / "data/manifest.json").exists()


def test_validation_labels_go_by_name_or_else_by_line(tmp_path):
    root, path = write(tmp_path / "source", official_tars()), tmp_path / "labels.txt"
    for text in (f"{TISSUE}\n{TENCH}\n", "\n".join(f"val/{name} {s}" for name, (_, s) in reversed(VAL.items()))):
        path.write_text(text)
        assert import_imagenet(root, path, 0, 0).rows["label"][-2:].tolist() == [TISSUE, TENCH]
    path.write_text(f"{TENCH}\n{SHARK}\n{TISSUE}")
    with pytest.raises(UserError, match="not one for each"):
        import_imagenet(root, path, 0, 0)


def rows_of(data):
    write_rows(data, text := io.StringIO())
    return pd.read_csv(io.StringIO(text.getvalue()), dtype={"label": str})


def test_imagenet_pi_is_joined_by_name_and_copies_no_image(packed, tmp_path):
    def lines(value):
        rows = [[name[10:], *(value(width, m) for m in range(16))] for name, width in reversed(TRAIN.items())]
        return "\n".join(",".join(map(str, row)) for row in rows).encode()

    files = {
        "labels/train.csv": lines(lambda width, m: 16 * width + m),
        "confidences/train.csv": lines(lambda width, m: width / 64 + m / 1024),
        "annotator_features.csv": "\n".join(f"{0.5 + m / 64},{15 + m}" for m in range(16)).encode(),
    }
    summary = cbm_jobs.pack_imagenet_pi(write(tmp_path / "release", files), tmp_path / "pi", data=packed, quiet=True)
    rows = rows_of(tmp_path / "pi").query("split == 'train'")
    width, m = rows["image"].map(TRAIN), rows["annotator"]
    assert len(rows) == len(rows.drop_duplicates(["image", "annotator"])) == 12 * 16
    assert rows["label"].map(summary["classes"].index).tolist() == (16 * width + m).tolist()
    expected = np.column_stack([width / 64 + m / 1024, 0.5 + m / 64, 15 + m])
    np.testing.assert_allclose(rows[["probability", "model_accuracy", "log_parameters"]], expected)
    assert labels_by_width(tmp_path / "pi", "test") == {40: 999, 41: 0}
    assert not list(tmp_path.glob("pi/**/*.tar"))

    for content, message in {
        b"version https://git-lfs\n": "LFS",
        files["labels/train.csv"].partition(b"\n")[2]: "no line for 1",
    }.items():
        with pytest.raises(UserError, match=message):
            cbm_jobs.pack_imagenet_pi(
                write(tmp_path / "release", {"labels/train.csv": content}), tmp_path / "x", data=packed
            )


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def shard(first, label):
    """Return a tar of three samples. Their keys have dots, and repeat from shard to shard."""
    files = {}
    for n in range(3):
        files |= {f"img.{n}.jpg": picture(first + n), f"img.{n}.pyd": pickle.dumps(FailsWhenUnpickled())}
        files |= {f"img.{n}.mask.png": picture(22), **label(f"img.{n}", n)}
    return tar(files)


def as_cls(key, n):
    return {f"{key}.cls": f"{n}\n".encode()}


def test_shards_with_cls_labels_by_brace_pattern(tmp_path):
    shards = {"x-train-00.tar": shard(30, as_cls), "x-train-01.tar": shard(33, as_cls)}
    write(tmp_path, {**shards, "x-validation-00.tar.gz": gzip.compress(shard(36, as_cls))})
    patterns = [f"{tmp_path}/x-train-{{00..01}}.tar", f"{tmp_path}/x-val*"]
    summary = cbm_jobs.pack_webdataset(patterns, tmp_path / "data", classes="imagenet", quiet=True)
    assert summary["classes"][2] == SHARK
    assert len(summary["classes"]) == 1000
    assert labels_by_width(tmp_path / "data", "train") == {30 + n: n % 3 for n in range(6)}
    assert labels_by_width(tmp_path / "data", "test") == {36 + n: n for n in range(3)}
    with pytest.raises(UserError, match=r"no shard at .*x-train-02"):
        cbm_jobs.pack_webdataset(f"{tmp_path}/x-train-{{00..02}}.tar", tmp_path / "other")


def test_keys_with_several_dots_and_packed_shards_are_read(packed, tmp_path):
    files = {
        f"s{n}.{end}": content
        for n in range(2)
        for end, content in {"in.jpg": picture(30 + n), "out.cls": b"%d" % n}.items()
    }
    cbm_jobs.pack_webdataset(write(tmp_path / "train", {"a.tar": tar(files)}), tmp_path / "stock", quiet=True)
    assert labels_by_width(tmp_path / "stock", "train") == {30: 0, 31: 1}
    cbm_jobs.pack_webdataset(packed / "shards", tmp_path / "again", quiet=True)
    assert sorted(rows_of(tmp_path / "again").to_numpy().tolist()) == sorted(rows_of(packed).to_numpy().tolist())


def test_json_keys_are_columns(tmp_path):
    def as_json(key, n):
        return {f"{key}.json": json.dumps({"kind": "abc"[n], "is_big": n > 0, "rater": n, "box": [1, 2]}).encode()}

    write(tmp_path / "shards", {"a.tar": shard(30, as_json)})
    roles = {"concepts": "is_*", "privileged": "rater", "val_fraction": 0, "test_fraction": 0}
    cbm_jobs.pack_webdataset(tmp_path / "shards", tmp_path / "data", label="kind", **roles, quiet=True)
    assert rows_of(tmp_path / "data").to_numpy().tolist() == [
        [f"a.tar/img.{n}", "abc"[n], "train", int(n > 0), n] for n in range(3)
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tar({"a.jpg": picture(30)}), "sample a: it has no .cls"),
        (tar({"a.xyz": b"", "a.txt": b"1"}), "sample a: it has 0 images"),
        (tar({"a.jpg": bytes(512), "a.cls": b"1", "b.jpg": bytes(512)})[:2048], "cut short"),
        (tar({"a.jpg": bytes(5000)})[:2048], "cut short"),
    ],
    ids=["no label", "no image", "cut between members", "cut within one"],
)
def test_no_sample_of_a_shard_is_lost_silently(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        cbm_jobs.pack_webdataset(write(tmp_path / "shards", {"a.tar": content}), tmp_path / "data")


@pytest.mark.full
def test_a_layer_moves_with_its_data_and_says_when_that_is_gone(data, tmp_path):
    shutil.copytree(data, tmp_path / "old/data")
    cbm_jobs.relabel(tmp_path / "old/data", tmp_path / "old/layer", "test_resnet", random_weights=True, quiet=True)
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert toy.train_here(toy.config("tram", {"epochs": 1}), new / "layer", tmp_path / "run")["test"]["count"] == 13
    shutil.rmtree(new / "data")
    with pytest.raises(UserError, match="A layer needs the data set"):
        cbm_jobs.inspect(new / "layer")
