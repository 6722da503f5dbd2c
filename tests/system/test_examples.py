"""The example with which each page of the manual opens, run as a reader would."""

import re
import subprocess

import pytest
from manual import PAGES, ROOT, opening_example
from processes import ENVIRONMENT

JVM_NOISE = re.compile("WARN|log level")
# What each example's output must show.
SHOWN = {
    "content.md": r"because_title[\s\S]+chess-post",
    "deployment.md": "Executors:",
    "erasure.md": "recommendations",
    "evaluation.md": r"blend[\s\S]+trending",
    "feeds.md": r"\n10 +\w+-post",
    "operations.md": r"published[\s\S]+published",
    "outcomes.md": r"site\.html[\s\S]+fallback[\s\S]+recommendations",
    "python.md": "chess-post",
    "refresh.md": "refresh",
    "rules.md": r"^user_id\n-+\n(jazz-fan-\d+\n)+$",
    "serving.md": r'chess-post[\s\S]+\{"user_id":',
    "start.md": "chess-post",
}


def shell(script, folder):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "spark-submit" in script.partition("#")[0] or "python" in script or not JVM_NOISE.search(done.stderr)
    return done.stdout


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    (clone / "jobs").symlink_to(ROOT / "jobs")
    shell("sparkugc demo", clone)
    return clone / "sparkugc-demo"


@pytest.mark.parametrize("page", list(filter(opening_example, PAGES)), ids=lambda page: page.name)
def test_the_opening_example_runs(demo_folder, page):
    printed = ""
    for language, code in opening_example(page):
        if language == "sh":
            printed += shell(code, demo_folder)
        elif language == "python":
            (demo_folder / "example.py").write_text(code)
            printed += shell("python example.py", demo_folder)
        elif named := re.match(r"# (\w+\.toml)\n", code):
            (demo_folder / named[1]).write_text(code)
    assert re.search(SHOWN[page.name], printed), printed
