"""SIGTERM loses no message for which `send` has returned, and stays the program's own signal."""

import signal
import subprocess
import sys

import psutil
import pytest

from testbed.collector import free_port
from tests.sending.test_delivery import PROGRAM, stored
from tests.support import ROOT

TERMINATE = "os.kill(os.getpid(), signal.SIGTERM)"


def run(address, name, after, before="", program=PROGRAM):
    command = [sys.executable, "-c", f"import os, signal, time\n{before}\n{program}\n{after}", address, name]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)


def numbers(collector, name):
    return stored(collector, name, "google.protobuf.EnumValue", ("name", "number"))


def test_every_send_that_has_returned_is_stored_although_threads_go_on_sending(collector):
    program = f"""
import threading
def work(first):
    for number in range(first, 10**6, 3):
        send(number, 1)
        os.write(1, b"%d " % number)
        if number == 3000:
            {TERMINATE}
threading.Thread(target=work, args=[1]).start()
threading.Thread(target=work, args=[0]).start()
work(2)
"""
    result = run(collector.address, "terminated", program)
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")
    sent, found = set(map(int, result.stdout.split())), numbers(collector, "terminated")
    assert 3000 in sent and sent <= set(found) and len(found) == len(set(found))


def test_a_pool_that_is_terminated_delivers_and_a_new_child_can_be_terminated(collector):
    program = """
import multiprocessing
forks = multiprocessing.get_context("fork")
with forks.Pool(2) as pool:
    pool.starmap(send, [(first, 1000) for first in range(0, 6000, 1000)])
for _ in range(10):
    (child := forks.Process(target=time.sleep, args=[30])).start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM
"""
    result = run(collector.address, "pool", program)
    assert (result.returncode, result.stderr) == (0, "")
    assert numbers(collector, "pool") == list(range(6000))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("signal.signal(signal.SIGTERM, lambda *_: None)", ""),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", ""),
        ("import faulthandler; faulthandler.register(signal.SIGTERM)", ""),
        ("", "old = signal.signal(signal.SIGTERM, lambda *args: callable(old) and old(*args))"),
        ("", "signal.signal(signal.SIGTERM, lambda *_: None); sender.close()"),
        ("", "import faulthandler; faulthandler.register(signal.SIGTERM); sender.close()"),
    ],
    ids=["earlier", "ignored", "set in C", "later, and calling ours", "later, and a close", "later in C, and a close"],
)
def test_the_programs_own_handler_decides(collector, before, after):
    result = run(collector.address, "own", f"{after}\n{TERMINATE}\ntime.sleep(0.05)\nprint('alive')", before)
    assert (result.returncode, result.stdout) == (0, "alive\n")


def test_the_last_close_puts_the_default_back(collector):
    program = """
Sender(sys.argv[1]).close()
assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
sender.close()
datagrams = Sender("udp://" + sys.argv[1])
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""
    assert run(collector.address, "closed", program).stderr == ""


def test_without_a_collector_it_gives_up_and_says_how_many():
    program = PROGRAM.replace("argv[1]", "argv[1], timeout=0.2")
    result = run(f"127.0.0.1:{free_port()}", "n", f"send(0, 7)\n{TERMINATE}\ntime.sleep(30)", program=program)
    assert (result.returncode, result.stderr.count("7 messages went unacknowledged")) == (-signal.SIGTERM, 1)


@pytest.mark.parametrize(("pause", "delivered"), [(0.1, 7), (1.2, 0)], ids=["passed on", "out of patience"])
def test_a_second_signal_cuts_the_wait_short_only_if_it_comes_late(collector, pause, delivered):
    """`timeout` signals both its child and the group, and a wrapper passes on what systemd sent to all of them.

    The collector is frozen until the second signal has come, so that the first can't have ended the process.
    """
    program = f"""
import threading
def again():
    time.sleep({pause})
    {TERMINATE}
    time.sleep(0.1)
    os.kill({collector.process.pid}, signal.SIGCONT)
send(0, 7)
threading.Thread(target=again).start()
{TERMINATE}
"""
    collector.process.send_signal(signal.SIGSTOP)
    try:
        result = run(collector.address, f"twice{delivered}", program)
        is_frozen = psutil.Process(collector.process.pid).status() == psutil.STATUS_STOPPED
    finally:
        collector.process.send_signal(signal.SIGCONT)
    assert (result.returncode, result.stderr, is_frozen) == (-signal.SIGTERM, "", not delivered)
    if delivered:
        assert numbers(collector, f"twice{delivered}") == list(range(delivered))
