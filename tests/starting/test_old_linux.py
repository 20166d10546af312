"""Linux 4.18, which many clusters run, imitated by making its missing calls fail."""

import shutil

import pytest


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_jobs_start_and_windows_are_touched_when_made(shell, job, driver, processes):
    main = """
        def shared_kib():
            status = open("/proc/self/status").read()
            return int(status.split("RssShmem:")[1].split()[0])
        def main(team):
            before = shared_kib()
            window = team.window(16 << 20, "u1")
            assert shared_kib() - before >= 15 << 10
            assert not window.local.any()
    """
    strace = ["strace", "-f", "-o", "/dev/null", "--seccomp-bpf", "-e", "trace=pidfd_open,madvise"]
    strace += ["-e", "inject=pidfd_open:error=ENOSYS", "-e", "inject=madvise:error=EINVAL"]
    shell.output(*strace, *job(main + "    main(rma.init())"))
    shell.output(*strace, *driver(main + "    rma.run(main, 2)"))
