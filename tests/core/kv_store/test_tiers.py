"""The bounds of both tiers, and the folder's format."""

import shutil

import numpy as np
import pytest

from jaxserve.core.kv_store.tiers import DiskTier, HostTier
from jaxserve.errors import StartError
from tests.helpers.serving import DATA

RECORD = [np.arange(200, dtype=np.uint8), np.arange(50, dtype=np.uint8)]


def test_a_file_of_format_1_is_read(tmp_path):
    shutil.copytree(DATA / "kv-format-1", tmp_path, dirs_exist_ok=True)
    into = [np.zeros_like(row) for row in RECORD]
    assert DiskTier(tmp_path, 2**20).read(b"name", into)
    assert [row.tolist() for row in into] == [row.tolist() for row in RECORD]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_the_least_recently_used_go_first(tmp_path, is_on_disk):
    tier = DiskTier(tmp_path, 2700) if is_on_disk else HostTier(2600)
    for number in range(1, 30):
        tier.touch(b"\1", 10**9 * number)
        tier.write(bytes([number]), RECORD, 10**9 * number)
    kept = [number for number in range(30) if bytes([number]) in tier]
    assert kept in ([1, *range(21, 30)], [1, *range(22, 30)])


def test_engines_that_share_a_folder_share_its_bound(tmp_path):
    bound, tiers = 100_000, [DiskTier(tmp_path, 100_000) for _ in range(3)]
    for number in range(1000):
        tiers[number % 3].write(number.to_bytes(2), RECORD, 10**9 * number)
        if number % 7 == 0:
            assert sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= bound
    assert (900).to_bytes(2) in tiers[1]  # which another wrote


def test_a_folder_that_is_a_link_or_a_file_is_refused(tmp_path):
    (tmp_path / "kv-1").symlink_to(tmp_path)
    with pytest.raises(StartError, match="is a link"):
        DiskTier(tmp_path, 1)
    (tmp_path / "file").touch()
    with pytest.raises(StartError, match="--kv-cache-dir"):
        DiskTier(tmp_path / "file", 1)
