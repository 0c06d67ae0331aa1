"""The usual ways of finding a fault in an env work in a worker, or name the way out."""

import pytest

import fastenv
from looking import Looker
from rigs import run_script


def test_output_arrives_from_a_worker_that_is_killed(tmp_path):
    source = """
        import ctypes, os, signal, fastenv
        from looking import Looker, looks
        class Dying(Looker):
            def look(self):
                print("from Python")
                ctypes.CDLL(None).puts(b"from C")
                os.kill(os.getpid(), signal.SIGKILL)
        print("once")
        try:
            looks([Dying])
        except fastenv.WorkerError:
            pass
        """
    printed = run_script(tmp_path, source, env={"PYTHONUNBUFFERED": ""})
    assert printed == "once\nfrom Python\nfrom C\n"


@pytest.mark.parametrize("line", ["breakpoint()", "pdb.set_trace()"])
def test_a_debugger_names_the_way_out(tmp_path, line):
    source = f"""
        import pdb, traceback
        from looking import Looker, looks
        class Halting(Looker):
            def look(self):
                {line}
                return 0
        try:
            looks([Halting])
        except Exception as error:
            print("".join(traceback.format_exception(error)))
        """
    assert "set FASTENV_WORKERS=0" in run_script(tmp_path, source)


@pytest.mark.parametrize(
    ("name", "advice"), [("remotes", "get_attr"), ("processes", "worker_pids"), ("buf_obs", "step")]
)
def test_the_peers_internals_say_what_to_use(name, advice):
    with fastenv.VectorEnv([Looker], workers=0) as envs:
        assert not hasattr(envs, name)
        pytest.raises(AttributeError, getattr, envs, name).match(f"{name}.*{advice}")
