"""`predict` with its images, its parts and its file in a bucket."""

import pytest

import toy
from cbm_core import UserError
from cbm_core.storage.files import write_text
from cbm_jobs import predict
from cbm_jobs.prediction.result_files import ResultFile


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_it_resumes_in_a_bucket_and_writes_the_same_file_as_on_a_disk(data, remote_data, out, tmp_path, name, capsys):
    toy.train_here(toy.config("joint", {"epochs": 1}), data, run := tmp_path / "run")
    predict(run, data=data, out=tmp_path / name)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultFile, "join", interrupt)
        with pytest.raises(KeyboardInterrupt):
            predict(run, data=remote_data, out=str(out / name))
    with pytest.raises(UserError, match="differ in: --explain"):
        predict(run, data=remote_data, out=str(out / name), explain=True)
    assert predict(run, data=remote_data, out=str(out / name)) == 13
    assert "13 of 13 images are done already" in capsys.readouterr().err
    assert (out / name).read_bytes() == (tmp_path / name).read_bytes()
    assert sorted(path.name for path in out.glob("**/*")) == [f".{name}.json", name]

    for image in ("no-ending", ".ipynb_checkpoints/1.png"):
        (out / "photos" / image).upload(data.parent / "source/test/1.png")
    assert predict(run, str(out / "photos"), out=str(out / name)) == 1
    write_text(out / name, "mine")
    with pytest.raises(UserError, match="a person's work"):
        predict(run, data=remote_data, out=str(out / name))
