import os
import resource
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import in_child

from fastai_memsafe.core.system.arguments import GB, MB
from fastai_memsafe.core.system.limits import memory_limit, oom_kill_count, rlimits, usable_cpus

V2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
NO_LIMIT = 9223372036854771712


def v1(controllers, top="/"):
    return f"31 20 0:27 {top} /sys/fs/cgroup/{controllers} rw - cgroup cgroup rw,{controllers}"


def system(root, groups, mounts, files):
    named = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    for name, text in (named | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=30 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))


def test_without_cgroups_the_limit_is_our_ram_plus_what_is_available(tmp_path):
    limit = memory_limit(ram=2 * GB, root=tmp_path)
    assert (limit.bytes, limit.source) == (32 * GB, "the machine")
    assert memory_limit(40 * GB, ram=2 * GB, root=tmp_path) == limit
    assert memory_limit(GB, ram=2 * GB, root=tmp_path).bytes == GB
    assert oom_kill_count(tmp_path) is None and usable_cpus(tmp_path) == 16


@given(st.lists(st.none() | st.integers(1, 20), min_size=3, max_size=3))
def test_the_tightest_ancestor_applies(tmp_path, sizes):
    folders = ["a", "a/b", "a/b/c"]
    files = {f"{folder}/memory.max": size * GB if size else "max" for folder, size in zip(folders, sizes, strict=True)}
    limit = memory_limit(ram=0, root=system(tmp_path, "0::/a/b/c", V2, files))
    assert limit.bytes == min([*filter(None, sizes), 30]) * GB
    assert limit.source.startswith("cgroup v2" if any(sizes) else "the machine")


def test_cache_is_not_pressure_but_a_neighbour_is(tmp_path):
    stat = f"active_file {2 * GB}\ninactive_file {2 * GB}\nslab_reclaimable {GB}"
    root = system(tmp_path, "0::/", V2, {"memory.max": 8 * GB, "memory.current": 8 * GB, "memory.stat": stat})
    assert memory_limit(ram=3 * GB, root=root).bytes == 8 * GB
    assert memory_limit(ram=GB, root=root).bytes == 6 * GB


def test_a_hybrid_container_that_mounts_only_its_own_group(tmp_path):
    mounts = "\n".join([V2.replace("cgroup rw", "cgroup/unified rw", 1), v1("memory", r"/docker/a\040b")])
    files = {
        "memory/memory.limit_in_bytes": 512 * MB,
        "memory/memory.usage_in_bytes": 500 * MB,
        "memory/memory.stat": f"total_inactive_file {400 * MB}",
        "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3",
    }
    root = system(tmp_path, "4:memory:/docker/a b\n0::/", mounts, files)
    limit = memory_limit(ram=100 * MB, root=root)
    assert limit.bytes == 512 * MB and limit.source.startswith("cgroup v1")
    assert oom_kill_count(root) == 3


@pytest.mark.parametrize("inherited, expected", [(NO_LIMIT, 30 * GB), (GB, GB)])
def test_version_1_without_a_limit_of_its_own(tmp_path, inherited, expected):
    files = {"memory/memory.limit_in_bytes": NO_LIMIT, "memory/memory.stat": f"hierarchical_memory_limit {inherited}"}
    assert memory_limit(ram=0, root=system(tmp_path, "4:memory:/", v1("memory"), files)).bytes == expected


def test_cpu_quotas_of_both_versions(tmp_path):
    files = {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}
    assert usable_cpus(system(tmp_path / "2", "0::/a/b", V2, files)) == 3
    quotas = {"cpu,cpuacct": 400000, "cpu,cpuacct/job": -1}
    files = {f"{folder}/cpu.cfs_quota_us": quota for folder, quota in quotas.items()}
    files |= {f"{folder}/cpu.cfs_period_us": 100000 for folder in quotas}
    assert usable_cpus(system(tmp_path / "1", "3:cpuset:/x\n2:cpu,cpuacct:/job", v1("cpu,cpuacct"), files)) == 4


def test_rlimits_that_are_set_are_reported():
    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (500 * GB, resource.getrlimit(resource.RLIMIT_AS)[1]))
        return rlimits()

    assert in_child(limited)["AS"] == 500 * GB
