"""Functions that the tests of `ChildProcess` run in a child."""

import logging
import os

from napari_fedcell.errors import FedcellError


def add_reply(channel, operand):
    print("Output of a library must not corrupt the pipe.")
    logging.getLogger("napari_fedcell.worker").info("Waiting for an operand")
    channel.send_event(os.environ["WORKER_NAME"])
    return operand + channel.receive_reply()


def raise_user_error(channel):
    raise FedcellError("a.tif is corrupt")


def divide_by_zero(channel):
    return 1 / 0


def exit_abruptly(channel):
    os._exit(9)


def wait_for_stop(channel):
    channel.send_event(os.getpid())
    channel.stop_event.wait()
