import io
import logging
import time

import pytest

from sparkugc import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_each_stage_has_one_line_and_on_a_terminal_a_bar(monkeypatch, caplog, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.01)
    stages = progress.Progress(lambda: (3, 8))
    with caplog.at_level(logging.INFO, "sparkugc"), stages.stage("train"), stages.stage("train/factors"):
        deadline = time.monotonic() + (10 if is_terminal else 0.05)
        while "3 of 8" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert [message.split(":")[0] for message in caplog.messages] == ["training, ABCPRec", "training"]
    assert list(stages.seconds) == ["train/factors", "train"]
    assert ("3 of 8 tasks" in screen.getvalue()) == is_terminal
    assert "ABCPRec" not in screen.getvalue()
