"""The default thread count, on control groups that are laid out in a folder."""

import os

import pytest

import qpool
from qpool._core import threads
from qpool._core.threads import cores_in_quota

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


def quota_with(folder, version, group, limits, top="/"):
    """`limits` has the quota in each group's file, by its path below the mount point."""
    mount_point = folder / "control groups"
    for path, quota in limits.items():
        (mount_point / path).mkdir(parents=True, exist_ok=True)
        if version == 2:
            (mount_point / path / "cpu.max").write_text(f"{quota or 'max'} 100000\n")
        else:
            (mount_point / path / "cpu.cfs_quota_us").write_text(f"{quota or -1}\n")
            (mount_point / path / "cpu.cfs_period_us").write_text("100000\n")
    escaped = str(mount_point).replace(" ", r"\040")
    kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct"
    (folder / "mountinfo").write_text(
        f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 20 0:26 {top} {escaped} rw shared:4 - {kind}\n"
    )
    own = f"0::{group}\n" if version == 2 else f"4:cpu,cpuacct:{group}\n3:cpuset:/other\n0::/\n"
    (folder / "cgroup").write_text(own)
    return cores_in_quota(folder)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "limits", "top", "cores"),
    [
        ("/", {".": 200000}, "/", 2),
        ("/", {".": 150000}, "/", 2),
        ("/", {".": 1000}, "/", 1),
        ("/", {".": None}, "/", None),
        ("/", {".": "nonsense"}, "/", None),
        ("/pod/app", {"pod": 300000, "pod/app": None, "pod/other": 100000}, "/", 3),
        ("/pod/app", {"pod": 300000, "pod/app": 800000}, "/", 3),
        ("/pod/app", {"pod": 300000, "pod/app": 200000}, "/", 2),
        ("/docker/a:b", {".": 400000}, "/docker/a:b", 4),
        ("/docker/a/job", {".": 400000, "job": 100000}, "/docker/a", 1),
        ("/elsewhere", {".": 400000}, "/docker/a", None),
        ("/../outside", {".": 400000}, "/", None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, version, group, limits, top, cores):
    assert quota_with(tmp_path, version, group, limits, top) == cores


def test_a_system_without_groups_has_no_quota(tmp_path):
    assert cores_in_quota(tmp_path) is None


@pytest.mark.parametrize(("quota", "expected"), [(None, 6), (2, 2), (9, 6)])
def test_the_default_is_within_the_quota_and_the_affinity_mask(monkeypatch, quota, expected):
    monkeypatch.delenv("QPOOL_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(threads, "_quota", lambda: quota)
    assert qpool.build_info().threads == expected
    monkeypatch.setenv("QPOOL_NUM_THREADS", "8")
    assert qpool.build_info().threads == 8
