import signal

from qpool._cli import main


def _run() -> None:
    # A closed pipe ends the program as it does others, and not with the status of a finding.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    main(prog_name="qpool")


if __name__ == "__main__":
    _run()
