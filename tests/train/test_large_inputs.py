"""Wide and sparse rows cost no more than they must."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from pdavi_fast import PartialAdapter
from pdavi_fast.data.inputs import read_domain
from pdavi_fast.data.rows import SparseRows


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def word_counts(rows, width, seed):
    generator = np.random.default_rng(seed)
    labels = np.arange(rows) % 4
    words = generator.integers(width, size=(rows, 16))
    words[:, :6] = 10 * labels[:, None] + words[:, :6] % 10
    starts = np.arange(0, words.size + 1, 16)  # a word that comes twice is stored twice
    return scipy.sparse.csr_array((np.ones(words.size, np.float32), words.ravel(), starts), (rows, width)), labels


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("order", ["C", pytest.param("F", marks=pytest.mark.slow)])
def test_wide_files_train_in_under_twice_their_size(tmp_path, order):
    files = tmp_path / "source.npy", tmp_path / "target.npy"
    for file, rows in zip(files, (1000, 100), strict=True):
        np.save(file, word_counts(rows, 30_000, rows)[0].toarray(order))
    small, labels = word_counts(1000, 600, 0)
    model = PartialAdapter(steps=4, device="cpu").fit(small.toarray(), labels, small.toarray())  # loads all code
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    model.fit(files[0], labels, files[1]).save(tmp_path / "model")
    assert resident_bytes("VmHWM") - before < 2 * sum(file.stat().st_size for file in files)


def test_a_file_in_fortrans_order_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("pdavi_fast.data.rows.MAPPED_BYTES", 100)
    np.save(tmp_path / "a.npy", values := np.arange(70.0).reshape(7, 10).T)
    rows = read_domain(tmp_path / "a.npy").rows
    assert all(np.array_equal(rows[at], values[at]) for at in (slice(2, 5), np.array([9, 0, 9]), 3))


def test_sparse_rows_stay_sparse_and_give_the_dense_result(monkeypatch):
    monkeypatch.setattr("pdavi_fast.method.anchors.RAW_VALUES", 200 * 1000)  # so that the centres need a whole pass
    (source, labels), (target, _) = word_counts(600, 1000, 0), word_counts(300, 1000, 1)
    source.data[5 * 16] = target.data[7 * 16] = -9999
    dense = PartialAdapter(steps=24, device="cpu").fit(source.toarray(), labels, target.toarray())
    made_dense, take = [], SparseRows.__getitem__
    monkeypatch.setattr(SparseRows, "__getitem__", lambda *given: made_dense.append(len(x := take(*given))) or x)
    sparse = PartialAdapter(steps=24, device="cpu").fit(source, labels, target)
    assert np.allclose(sparse.predict_proba(target), dense.predict_proba(target.toarray()), atol=1e-3)
    assert sparse.notes_ == dense.notes_
    assert len(sparse.notes_) == 2
    assert not made_dense


@pytest.mark.parametrize(
    ("ids", "named"), [(False, "row {} (counting from 1) lies"), (True, "the row with the id 'p{}' lies")]
)
def test_a_stray_row_is_named_as_its_file_has_it(tmp_path, ids, named):
    labels = np.arange(300) % 3
    table = pd.DataFrame(np.random.default_rng(0).normal(3 * labels[:, None], size=(300, 4)), columns=list("abcd"))
    table["label"] = np.where(np.arange(300) % 2, labels, -1)
    table.iloc[[101, 200], :4] = -9999
    (table.assign(id=[f"p{row + 1}" for row in range(300)]) if ids else table).to_csv(tmp_path / "a.csv", index=False)
    notes = "\n".join(PartialAdapter(steps=4).fit(tmp_path / "a.csv").notes_)
    assert f"In the source, {named.format(102)}" in notes
    assert f"In the target, {named.format(201)}" in notes
