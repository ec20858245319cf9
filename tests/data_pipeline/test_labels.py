import json

import pytest

from axolotl_jax.data_pipeline.labels import read_category_labels
from axolotl_jax.errors import InputError

FILES = {"1": "a/Scan.obj", "2": "b/Scan.obj", "3": "c/é.glb"}


def test_read_category_labels_accepts_csv_with_bom_backslashes_and_decomposed_accents(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("\ufeffLabel,File\r\nx,b\\Scan.obj\r\n\r\ny, e\u0301\r\n", encoding="utf-8")
    assert read_category_labels(path, FILES) == {"2": "x", "3": "y"}


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize(("encoding", "preamble"), [("utf-8", ""), ("utf-16", ""), ("utf-8", "sep=,\n")])
def test_read_category_labels_detects_delimiter(tmp_path, delimiter, encoding, preamble):
    path = tmp_path / "labels.csv"
    path.write_text(f'{preamble}"file",label\na/Scan,"x,1"\né,y\n'.replace(",", delimiter), encoding=encoding)
    assert read_category_labels(path, FILES) == {"1": f"x{delimiter}1", "3": "y"}


def test_read_category_labels_accepts_g_objaverse_json(tmp_path):
    path = tmp_path / "labels.json"
    path.write_text(json.dumps([{"object_index": "é.glb", "label": "x"}, {"object_index": "a/Scan", "label": "y"}]))
    assert read_category_labels(path, FILES) == {"3": "x", "1": "y"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("file,label\nScan.obj,x", "matches 2 objects"),
        ("file,label\né,x\nc/é.glb,y", "two different labels"),
        ("name;label\né;x", "must name the columns"),
        ("file,label\né,x\na/Scan,X", "only in case"),
        ("file,label\né,x", "at least 2 categories"),
    ],
)
def test_read_category_labels_rejects_invalid_table(tmp_path, content, expected_message):
    path = tmp_path / "labels.csv"
    path.write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=expected_message):
        read_category_labels(path, FILES)
