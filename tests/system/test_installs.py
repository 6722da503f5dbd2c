"""The demo outside the checkout: from a wheel and from git, on the oldest, the usual and the newest Spark."""

import sys
import sysconfig

import pytest
from processes import ENVIRONMENT, ROOT, finish


@pytest.mark.parametrize(
    ("spark", "origin"), [("pyspark==3.5.*", "wheel"), ("pyspark==4.1.*", "git"), ("pyspark", "wheel")]
)
def test_the_demo_runs(tmp_path, spark, origin):
    log, python = tmp_path / "log", tmp_path / "venv/bin/python"
    finish([sys.executable, "-m", "venv", tmp_path / "venv"], log)
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        finish([python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, package], log)
        (package,) = tmp_path.glob("*.whl")
    finish([python, "-m", "pip", "install", "--no-compile", spark], log)
    finish([python, "-m", "pip", "install", "--no-deps", package], log)
    # The other dependencies take gigabytes, so they are borrowed. What is installed here comes first.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": ENVIRONMENT | {"PATH": f"{python.parent}:{ENVIRONMENT['PATH']}"}}
    found = finish(
        [python, "-c", "import pyspark, sparkugc; print(pyspark.__version__, pyspark.__file__, sparkugc.__file__)"],
        log,
        **options,
    )
    print(found)
    assert found.count(str(site)) == 2
    assert finish([python.with_name("sparkugc"), "demo"], log, **options).count("chess-post-") >= 4
