"""Asks the running agent for its report."""

import socket

import msgspec

from device_plugin.model.errors import UserError
from device_plugin.model.paths import Paths
from device_plugin.model.report import Report

ANSWER_SECONDS = 5  # The agent answers from memory, so a longer silence means that it is stuck.


class NoAgent(UserError):
    pass


def ask(paths: Paths, patience: float = ANSWER_SECONDS) -> Report:
    path = paths.status_socket
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(patience)
            connection.connect(str(path))
            with connection.makefile("rb") as answer:
                return msgspec.json.decode(answer.read(), type=Report)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise NoAgent(
            f"no agent answers on {path}. Run this in the agent's pod with `kubectl exec`, "
            "or pass the --kubelet-dir that the agent has."
        ) from None
    except PermissionError:
        raise UserError(f"only the agent's user may open {path}. Run this as root.") from None
    except (TimeoutError, BlockingIOError):
        raise UserError(f"the agent on {path} does not answer. Read its log, and restart it.") from None
    except OSError as error:
        raise UserError(f"cannot ask the agent on {path}: {error}. Check --kubelet-dir.") from None
    except msgspec.DecodeError as error:
        raise UserError(
            f"cannot read the agent's answer ({error}). Use the agent's own version of this command."
        ) from None
