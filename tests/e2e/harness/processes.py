"""Running commands and daemons, and waiting for what they do."""

import shlex
import signal
import subprocess
import sys
import time

POLL_SECONDS = 0.05
# Only a failing test waits this long. It covers a kubelet retry on a machine that is overloaded.
PATIENCE_SECONDS = 90


class CommandError(Exception):
    """A command failed. The message holds all that it printed."""


def run(*command, check=True, **options):
    """Run a command to its end, and return the `CompletedProcess` with its output as text."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if check and done.returncode:
        raise CommandError(f"{shlex.join(words)} exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done


def python_calling(function, *arguments):
    """Return a command line that calls `function` in a new interpreter, with text arguments."""
    module, name = function.__module__, function.__name__
    return [sys.executable, "-c", f"import sys, {module}; {module}.{name}(*sys.argv[1:])", *arguments]


def wait_until(probe, what="the condition", timeout=PATIENCE_SECONDS):
    """Call `probe` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(POLL_SECONDS)
    return result


def stays(probe, seconds):
    """Tell whether `probe` keeps returning something true for that long."""
    deadline = time.monotonic() + seconds
    while probe():
        if time.monotonic() > deadline:
            return True
        time.sleep(POLL_SECONDS)
    return False


class Daemon:
    """A long-running process that can be started many times and appends to one log."""

    def __init__(self, log_file):
        self.log_file = log_file
        self.process = None
        self._start_offset = 0
        log_file.write_bytes(b"")

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        """All that it has printed, over every start."""
        return self.log_file.read_text(errors="replace")

    @property
    def log_since_start(self):
        with self.log_file.open("rb") as log:
            log.seek(self._start_offset)
            return log.read().decode(errors="replace")

    def spawn(self, *command, **options):
        assert not self.running, f"{self.log_file.stem} is already running"
        with self.log_file.open("ab") as log:
            self._start_offset = log.tell()
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    def wait_until(self, probe, what, timeout=PATIENCE_SECONDS):
        """Wait for `probe`, but fail at once if the process exits."""

        def probe_while_alive():
            alive = self.running
            result = probe()
            if not result and not alive:
                raise CommandError(
                    f"{self.log_file.stem} exited before {what}\n{self.log_since_start[-3000:]}"
                )
            return result

        return wait_until(probe_while_alive, what, timeout)

    def wait_for_log(self, text, timeout=PATIENCE_SECONDS):
        """Wait until it has printed `text` since its last start."""
        self.wait_until(lambda: text in self.log_since_start, f"the log line {text!r}", timeout)

    def stop(self):
        """Send SIGTERM, wait, and return the exit status."""
        return self._end(signal.SIGTERM)

    def kill(self):
        """Send SIGKILL and wait. Does nothing if it is not running."""
        self._end(signal.SIGKILL)

    def _end(self, how):
        if self.process is None:
            return None
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_SECONDS)
