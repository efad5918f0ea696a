import io
import signal
import sys

from qpool._cli import main


def _run() -> None:
    if sys.platform != "win32":
        # A closed pipe ends the program as it does others, and not with the status of a finding.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives a pipe or a file a code page that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    main(prog_name="qpool")


if __name__ == "__main__":
    _run()
