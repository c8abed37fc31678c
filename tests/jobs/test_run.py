import signal
import subprocess
import sys

import psutil
import pytest
from django.core.management import CommandError, call_command

from django_distlock import lock, testing
from django_distlock.operations.report import gather
from tests.support.locks import await_waiters, listed
from tests.support.servers import eventually

pytestmark = [pytest.mark.stores("sqlite"), pytest.mark.usefixtures("database")]

#: Prints the pid of a child that ignores SIGTERM, and waits.
DAEMON = ("sh", "-c", "(trap '' TERM; exec sleep 100) & echo $!; wait")


@pytest.fixture
def run(launch):
    def run(*args):
        return launch("django", "distlock_run", *args, stdout=subprocess.PIPE)

    return run


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_passes_on_arguments_and_the_exit_code(run):
    process = run("job", "--", "sh", "-c", 'echo "$@"; exit 3', "sh", "--", "--help")
    assert (process.stdout.read(), process.wait()) == ("-- --help\n", 3)
    assert [(job.name, job.outcome) for job in gather().jobs] == [("job", "failed")]


def test_it_passes_on_signals(run):
    process = run("job", "--", "sh", "-c", "echo up; exec sleep 100")
    process.stdout.readline()
    process.terminate()
    assert process.wait(20) == 128 + signal.SIGTERM


def test_under_nohup_the_program_survives_a_hangup(run):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        process = run("job", "--", "sh", "-c", "kill -HUP $PPID $$; echo alive")
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert (process.stdout.read(), process.wait()) == ("alive\n", 0)


@pytest.mark.parametrize(("inner", "code"), [("job", 1), ("other", 0)])
def test_a_job_of_its_own_name_inside_it_fails_rather_than_skips(run, inner, code):
    job = f"from django_distlock import once; once({inner!r}, per=1)(lambda: 1)()"
    shell = sys.executable, "-m", "django", "shell", "-c", job
    assert run("job", "--", *shell).wait(60) == code


def test_it_skips_when_busy_or_not_due_and_force_keeps_the_schedule(tmp_path):
    def runs(*options):
        call_command("distlock_run", *options, "job", "touch", tmp_path / "ran")
        return bool([path.unlink() for path in tmp_path.iterdir()])

    with lock("job").acquire():
        assert not runs()
    assert [runs("--per", "1h", "--force"), runs("--per", "1h")] == [True, True]
    assert not runs("--per", "1h")
    assert [runs("--per=1h", "--force"), runs()] == [True, True]
    assert not runs("--per", "1h")


def test_failures_have_exit_codes_of_their_own(tmp_path):
    def code(*args):
        with pytest.raises(CommandError) as caught:
            call_command("distlock_run", *args)
        return caught.value.returncode

    with testing.unavailable():
        assert code("job", "touch", tmp_path / "ran") == 69
    assert not (tmp_path / "ran").exists()
    assert code("", "true") == code("job", "true", "--per=0") == 64
    assert code("job", "/no/such") == 127


@pytest.mark.stores("sqlite", "postgresql")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_takes_over_and_the_old_program_is_gone(store, run, fault):
    store.configure(LEASE=2)
    leader = run("leader", "--standby", "--", *DAEMON)
    child = int(leader.stdout.readline())
    standby = run("leader", "--standby", "--", *DAEMON)
    await_waiters("leader")
    assert not ended(child)
    leader.send_signal(fault)
    assert int(standby.stdout.readline())
    eventually(lambda: ended(child), 2)


def test_a_leader_that_loses_its_lock_stops_its_program_and_children(store, run):
    store.configure(LEASE=3)
    leader = run("leader", "--", *DAEMON)
    child = int(leader.stdout.readline())
    eventually(lambda: listed("leader", "held"))
    call_command("distlock_release", "leader", "--noinput")
    assert leader.wait(20) == 75
    eventually(lambda: ended(child))


@pytest.mark.stores("redis")
@pytest.mark.slow
def test_after_a_lost_lock_the_next_program_waits_for_the_first_to_stop(
    store, run, here, tmp_path
):
    store.configure(LEASE=2)
    leader = run("job", "--grace", "1", "--", *DAEMON[:2], f"trap '' TERM; {DAEMON[2]}")
    child = int(leader.stdout.readline())
    store.forget_locks()
    probe = f"grep -s State /proc/{child}/status > {tmp_path}/state; true"
    call_command("distlock_run", "--standby", "job", "--", "sh", "-c", probe)
    assert "sleeping" not in (tmp_path / "state").read_text()
    assert leader.wait(20) == 75


def test_the_program_is_told_its_tick(tmp_path, set_clock):
    def tick(*options):
        program = "sh", "-c", f"printf $DISTLOCK_TICK > {tmp_path}/tick"
        schedule = "--cron", "@monthly", "--tz", "Europe/Paris"
        call_command("distlock_run", *schedule, *options, "job", "--", *program)
        return (tmp_path / "tick").read_text()

    set_clock("2027-01-31 23:59:40+01:00")
    assert tick() == "2027-02-01T00:00:00+01:00"
    set_clock("2027-03-09 12:00+01:00")
    assert tick("--force") == "2027-03-01T00:00:00+01:00"


def test_it_takes_a_cron_expression(tmp_path, set_clock):
    def runs(*options):
        call_command("distlock_run", *options, "job", "touch", tmp_path / "ran")
        return bool([path.unlink() for path in tmp_path.iterdir()])

    set_clock("2028-02-29 00:10+00:00")
    assert [runs("--cron", "0 0 29 2 *", "--tz", "UTC") for _ in "12"] == [True, False]
    for options in ("--cron", "soon"), ("--cron", "* * * * *", "--per", "1h"):
        with pytest.raises(CommandError) as caught:
            runs(*options)
        assert caught.value.returncode == 64


def test_without_process_groups_it_refuses(monkeypatch):
    monkeypatch.delattr("os.killpg")
    with pytest.raises(CommandError, match="process groups"):
        call_command("distlock_run", "job", "true")
