"""Each way of installing gives a fastenv that works, and gives the right values."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.version import Version

import rollouts
from nodes import ROOT, TOOL_PYTHON, TOOLS, WHEELHOUSE, Node, run
from old_releases import pins

pytestmark = pytest.mark.timeout(900)

SHORT_BENCH = ["CartPole-v1", "-n2", "--rounds=2", "--seconds=0.01", "--json"]
SHORT_BENCH += [f"--skip={row}" for row in ("AsyncVectorEnv", "limit", "split")]


def bundle(version, glibc, *options, status=0):
    script = [TOOL_PYTHON, ROOT / "scripts/bundle.py", "--folder", WHEELHOUSE]
    return run(*script, "--glibc", glibc, *options, version, status=status)


def node_from_bundle(folder, version, glibc, *options):
    bundle(version, glibc, *options)
    node = Node(folder, version)
    shutil.copytree(WHEELHOUSE / f"bundle-python{version}-glibc{glibc}", folder / "bundle")
    node.run(*node.pip_install, "--isolated", "--no-index", *folder.glob("bundle/*.whl"))
    return node


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {Requirement(each).name for each in needed}
    also = " ".join(f"{name}=={pins('3.10')[name]}" for name in names)
    return node_from_bundle(tmp_path_factory.mktemp("oldest"), "3.10", "2.17", f"--also={also}")


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    return node_from_bundle(tmp_path_factory.mktemp("newest"), "3.14", "2.28")


@pytest.fixture(params=["oldest", "newest"])
def node(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def digests():
    """From the checkout's own build, which the rest of the tests have examined."""
    return {env_id: rollouts.digest_of_kernel(env_id) for env_id in rollouts.KERNELS}


@pytest.mark.parametrize("tag", ["cp310", "cp314"])
def test_a_wheel_needs_nothing_newer_than_glibc_2_17(tag, tmp_path):
    (wheel,) = WHEELHOUSE.glob(f"*-{tag}-*.whl")
    verdict = " ".join(run(TOOL_PYTHON, "-m", "auditwheel", "show", wheel).stdout.split())
    assert 'consistent with the following platform tag: "manylinux_2_17_' in verdict
    assert "libstdc++" not in verdict
    with zipfile.ZipFile(wheel) as archive:
        assert {"fastenv/py.typed", "fastenv/_core.pyi"} <= set(archive.namelist())
        (module,) = (name for name in archive.namelist() if name.endswith(".so"))
        module = archive.extract(module, tmp_path)
    assert run(TOOLS / "python/bin/patchelf", "--print-rpath", module).stdout.strip() == ""
    assert run("nm", "-D", "--defined-only", module).stdout.split()[2::3] == ["PyInit__core"]


def test_a_node_has_no_compiler_and_no_network(newest):
    look = "import shutil as s, socket; print(s.which('c++'), dict(socket.if_nameindex())[1])"
    assert newest.run(newest.python, "-c", look).stdout == "None lo\n"
    routes = newest.run(shutil.which("cat"), "/proc/net/route").stdout
    assert routes.splitlines()[1:] == []


def test_the_oldest_versions_give_the_right_values(oldest, digests):
    found = oldest.findings()
    assert found["python"] == "3.10"
    assert all(Version(found[name]) == pins("3.10")[name] for name in ("numpy", "gymnasium"))
    assert found["digests"] == digests


def test_the_newest_versions_give_the_right_values(newest, digests):
    found = newest.findings()
    assert (found["python"], Version(found["numpy"]).major) == ("3.14", 2)
    assert Version(found["gymnasium"]) >= Version(gym.__version__)
    assert found["digests"] == digests


def test_a_cpu_without_avx2_gives_the_same_values(oldest, digests):
    # Forked workers stay under the emulator, where new interpreters would not.
    emulator = [shutil.which("qemu-x86_64-static"), "-cpu", "Nehalem"]
    found = oldest.findings("fork", emulator=emulator)
    assert found["instruction_sets"] == ["portable"]
    assert found["digests"] == digests


def test_bench_runs(node):
    results = json.loads(node.run("fastenv", "bench", *SHORT_BENCH).stdout)["results"]
    speeds = {row["name"]: row["steps_per_second"] for row in results}
    assert min(speeds[name] for name in ("fastenv.VectorEnv", "fastenv native")) > 0


def test_doctor_passes_and_names_each_missing_extra(node):
    shown = node.run("fastenv", "doctor").stdout
    extras = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]\n")[2]
    extras = re.findall(r"^(\w+) = ", extras.partition("\n[")[0], re.MULTILINE)
    assert "sb3" in extras
    for extra in extras:
        assert re.search(rf"^  {extra} +missing; run: pip install \S", shown, re.MULTILINE)


def test_without_extras_each_module_loads_or_names_what_it_lacks(node):
    source = """if True:
        import importlib, json, pkgutil, fastenv
        refusals = {}
        for module in pkgutil.iter_modules(fastenv.__path__, "fastenv."):
            try:
                importlib.import_module(module.name)
            except ImportError as error:
                refusals[module.name] = str(error)
        print(json.dumps(refusals))
        """
    refusals = json.loads(node.run(node.python, "-c", source).stdout)
    assert "pip install stable-baselines3" in refusals["fastenv.sb3"]
    for message in refusals.values():
        assert re.search(r"the \w+ extra.*pip install", message, re.DOTALL)


def test_a_bundle_holds_only_what_its_glibc_can_load(oldest):
    for wheel in oldest.folder.glob("bundle/*.whl"):
        assert re.search(r"-any\.whl|manylinux(1|2010|2014|_2_(5|12|17))_", wheel.name)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["3.10", "2.12"], "give 2.17 or later"),
        (["3.9", "2.17"], "give one of 3.10"),
        (["3.10", "2.17", "--extras=sb4"], "no extra 'sb4'; give any of sb3"),
        (["3.10", "2.17", "--also=numpy<1"], "could not be gathered"),
    ],
)
def test_a_bundle_that_cannot_be_made_leaves_the_last_one(oldest, arguments, words):
    before = sorted(WHEELHOUSE.rglob("*"))
    assert words in bundle(*arguments, status=1).stderr
    assert sorted(WHEELHOUSE.rglob("*")) == before


def test_the_slurm_script_of_the_manual(newest):
    (script,) = re.findall(
        r"```sh\n(#!.*?#SBATCH.*?)```", _manual().replace("3.11", "3.14"), re.DOTALL
    )
    run(TOOLS / "checkers/bin/shellcheck", "-", input=script)

    programs, scratch = newest.folder / "programs", newest.folder / "scratch"
    programs.mkdir()
    scratch.mkdir()
    (programs / "python3.14").symlink_to(newest.python.resolve())
    (programs / "mktemp").symlink_to(shutil.which("mktemp"))
    (programs / "rm").symlink_to(shutil.which("rm"))
    (newest.folder / "bundle-python3.14-glibc2.28").symlink_to("bundle")
    (newest.folder / "train.py").write_text("import fastenv; print('using', fastenv.__file__)")
    variables = {"PATH": str(programs), "TMPDIR": str(scratch)}
    assert f"using {scratch}" in newest.run(shutil.which("bash"), "-c", script, **variables).stdout
    assert not list(scratch.iterdir())


def _manual():
    return (ROOT / "docs/install.md").read_text()


def sdist(_):
    (archive,) = WHEELHOUSE.glob("*.tar.gz")
    return archive


def git_url(folder):
    """Of a new repository, so that what is not committed yet is tested too."""
    listed = run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).stdout.split("\0")
    for name in map(Path, listed):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]):
        run(*git, *command)
    return f"fastenv-rl @ git+file://localhost{folder}"


@pytest.mark.parametrize(("source", "version"), [(sdist, "3.10"), (git_url, "3.14")])
def test_an_install_from_source_gives_the_right_values(source, version, digests, tmp_path):
    node = Node(tmp_path, version)
    # The wheels were optimised builds of this sdist. Two more would take minutes.
    unoptimised = os.environ | {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
    run("nice", *node.pip_install, source(tmp_path / "source"), env=unoptimised)
    assert node.findings("fork")["digests"] == digests
    assert json.loads(node.run("fastenv", "bench", *SHORT_BENCH).stdout)["results"]
