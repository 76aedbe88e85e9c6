"""docs/tutorial.md, followed from top to bottom. Each command must print what the page shows below it."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack

from playwright.sync_api import expect

from testbed.collector import BIN, free_port, wait_for
from tests.support import ROOT, need
from tests.web.browser import figures, names, settled

# These are the words before a block, its language, its text, and the output that is shown for it.
STEP = re.compile(r"(.*?)^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)


def untimed(output):
    return re.sub(r"@\[[\d.]+\]", "", output)


def test_the_tutorial(start, page):
    need(shutil.which("prometheus") and shutil.which("promtool"), "Prometheus")
    collector = start()
    # The page's `make run` has a test of its own. It also starts the demo, whose names must not clash with the page's.
    collector.cli("demo", "--to", collector.port, "--count", 1, "--history", 0).check_returncode()
    text = (ROOT / "docs" / "tutorial.md").read_text()
    for usual, own in (3333, collector.port), (8081, collector.api_port), (9099, free_port()):
        text = text.replace(f":{usual}", f":{own}")
    environment = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PBTWIST_API": collector.api,
        "PBTWIST_TO": str(collector.port),
    }
    terminal = {"shell": True, "cwd": collector.folder, "env": os.environ | environment, "text": True}

    def wait_for_output(command, shown):
        printed = []

        def matches():
            printed.append(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **terminal).stdout)
            return untimed(printed[-1]) == untimed(shown)

        wait_for(matches, lambda: f"{command} to print\n{shown}and not\n{printed[-1]}", 60, 0.3)

    answers = 0
    with ExitStack() as background:
        for words, language, block, shown in STEP.findall(text):
            if shown:
                wait_for_output(block, shown)
                answers += 1
            elif language == "sh":
                for command in block.replace("\\\n", "").splitlines():
                    if command.endswith(" &"):
                        process = background.enter_context(subprocess.Popen(f"exec {command[:-2]}", **terminal))
                        background.callback(process.kill)
                    else:
                        subprocess.run(command, check=True, **terminal)
            elif language != "console":
                (name,) = re.findall(r"[Ss]ave (?:this|it) as `(.*?)`", words)
                (collector.folder / name).write_text(block)
    assert answers == text.count("```text")

    page.goto(re.search(r"Open <(.*?)>", text)[1])
    page.get_by_label("Search").fill("in_bytes")
    page.get_by_title("Switch.links.in_bytes").click()
    settled(page)
    expect(names(page)).to_have_count(2)
    assert sorted(figures(page, "mean")) == [8e6, 80e6]
