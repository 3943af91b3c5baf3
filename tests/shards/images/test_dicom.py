"""DICOM files become what a viewer shows. The expected values are worked out from the standard's formulas."""

import io

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

import cbm_jobs
import kinds
from cbm_core import UserError
from cbm_core.images.uploads import RequestRefused, check_upload
from cbm_core.images.validation import decode_file
from cbm_core.images.viewing import UnusableImage
from cbm_shards.format.dataset import Dataset

STORED = np.array([[0, 1000, 1064, 1164, 2000]], np.uint16)
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}  # −1024, −24, 40, 140, 976


def grey(content):
    pixels = decode_file(content).pixels
    assert pixels.dtype == np.uint8
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0]


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, [0, 62, 66, 72, 125]),
        ({"bits": 16}, [0, 128, 136, 148, 255]),
        (CT, [0, 87, 128, 192, 255]),
        ({**CT, "WindowCenter": [40, 500], "WindowWidth": [400, 10]}, [0, 87, 128, 192, 255]),
        ({**CT, "photometric": "MONOCHROME1"}, [255, 168, 127, 63, 0]),
        ({**CT, "photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [255, 168, 127, 63, 0]),
        ({**CT, "VOILUTFunction": "SIGMOID"}, [0, 88, 128, 186, 255]),
        ({**CT, "RescaleSlope": 0.5, "RescaleIntercept": -500}, [0, 102, 123, 155, 255]),
        ({**CT, "WindowWidth": 0}, [0, 62, 66, 72, 125]),
        ({"PixelPaddingValue": 0, "bits": 16}, [0, 0, 16, 42, 255]),
        (
            {"VOILUTSequence": item(LUTDescriptor=[3, 1063, 16], LUTData=np.array([0, 13107, 65535], "<u2").tobytes())},
            [0, 0, 51, 255, 255],
        ),
        (
            {
                "SharedFunctionalGroupsSequence": item(
                    PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024),
                    FrameVOILUTSequence=item(WindowCenter=40, WindowWidth=400),
                )
            },
            [0, 87, 128, 192, 255],
        ),
    ],
)
def test_grey_values_are_rescaled_windowed_and_inverted(tags, expected):
    assert grey(kinds.dicom(STORED, **tags))[0].tolist() == expected


def test_an_8_bit_file_without_a_window_keeps_its_values():
    assert grey(kinds.dicom(np.array([[20, 90, 200]], np.uint8), bits=8))[0].tolist() == [20, 90, 200]


def test_an_image_that_uses_little_of_its_range_keeps_its_contrast():
    assert grey(kinds.dicom(np.array([[10, 60, 260]], np.uint16)))[0].tolist() == [0, 51, 255]


def test_signed_values_keep_their_order():
    assert grey(kinds.dicom(np.array([[-1000, -500, 1000]], np.int16)))[0].tolist() == [65, 96, 190]


@pytest.mark.parametrize("form", ["RLE", "jp2klossless", "jpeg_ls_lossless", "bigendian", "implicit"])
def test_real_compressed_files_equal_the_plain_one(form):
    """These come with pydicom, and other programs have written them."""
    plain, other = (open_sample(f"MR_small{ending}.dcm") for ending in ("", f"_{form}"))
    assert (grey(other) == grey(plain)).all()
    assert check_upload("film", other) > 0


def open_sample(name):
    with open(get_testdata_file(name, download=False), "rb") as file:  # noqa: PTH123
        return file.read()


@pytest.mark.parametrize(
    "name", ["SC_rgb_rle.dcm", "SC_rgb_rle_16bit.dcm", "SC_rgb_jpeg_gdcm.dcm", "SC_rgb_jpeg_dcmtk.dcm"]
)
def test_colour_bars_have_their_colours(name):
    bars = decode_file(open_sample(name)).pixels[[5, 25, 45, 95], 50].astype(int)
    assert bars == pytest.approx(np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]]), abs=6)  # JPEG


def test_what_is_not_one_image_is_refused_with_its_cause():
    with pytest.raises(UnusableImage, match="a DICOM with 2 frames"):
        decode_file(kinds.dicom(np.zeros((2, 4, 5), np.uint16)))
    with pytest.raises(UnusableImage, match="without an image"):
        decode_file(open_sample("reportsi.dcm"))
    with pytest.raises(UnusableImage, match="its DICOM cannot be read"):
        decode_file(kinds.dicom(np.zeros((40, 40), np.uint16))[:-900])


def test_the_server_refuses_files_that_hide_their_size():
    with pytest.raises(RequestRefused, match="deflated"):
        check_upload("film", kinds.dicom(STORED, compression=uid.DeflatedExplicitVRLittleEndian))
    for name in ("MR_small_jp2klossless.dcm", "MR_small_jpeg_ls_lossless.dcm"):
        file = pydicom.dcmread(io.BytesIO(open_sample(name)))
        file.Rows = file.Columns = 2
        file.save_as(content := io.BytesIO())
        with pytest.raises(RequestRefused, match="do not have the size"):
            check_upload("film", content.getvalue())
    with pytest.raises(RequestRefused, match="limit for this kind of DICOM"):
        check_upload("film", kinds.dicom(STORED, Rows=7000, Columns=7000))


def splits_by_patient(data, rows):
    dataset = Dataset(data)
    split = {name: split for split in dataset.manifest.splits for name in dataset.image_names(split).to_pylist()}
    return rows["image"].map(split).groupby(rows["owner"]).nunique()


def test_a_patient_stays_in_one_split_and_no_tag_is_stored(tmp_path):
    rows = kinds.write_films(tmp_path / "films")
    cbm_jobs.pack_folder(tmp_path / "films", data := tmp_path / "data", quiet=True)
    assert splits_by_patient(data, rows).max() == 1
    assert sum(len(set(Dataset(data).samples(split).groups)) for split in ("train", "val", "test")) == 20
    stored = b"".join(path.read_bytes() for path in data.rglob("*") if path.is_file())
    assert not any(tag in stored for tag in (b"MRN-77", b"Quillfeather", b"DICM"))

    cbm_jobs.pack_folder(tmp_path / "films", tmp_path / "mixed", group="none", quiet=True)
    assert splits_by_patient(tmp_path / "mixed", rows).max() > 1


def test_given_splits_that_divide_a_patient_are_refused_without_the_id(tmp_path):
    rows = kinds.write_films(tmp_path).drop(columns="owner").assign(split=["train"] * 50 + ["test"] * 10)
    with pytest.raises(UserError, match=r"left/48.dcm \(train\) and left/50.dcm \(test\)") as error:
        cbm_jobs.pack_table(rows, tmp_path / "data", image="image", label="side", root=tmp_path)
    assert "MRN" not in str(error.value)
