"""The user's control over a running client: stopping, leaving, pausing and training hours."""

import math
import threading
import time
from datetime import datetime

from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import is_flag_set
from napari_fedcell.federation.protocol.messages import Availability


class ClientControl:
    def __init__(self, options: ClientOptions, stop_event: threading.Event) -> None:
        self.stop_event = stop_event
        self._options = options
        self._deadline = math.inf

    def start_timer(self) -> None:
        """Start counting `max_hours`."""
        self._deadline = time.monotonic() + 3600 * (self._options.max_hours or math.inf)

    def is_leave_requested(self) -> bool:
        return self.stop_event.is_set() or is_flag_set("leave")

    def get_stop_message(self) -> str | None:
        """Why the client must stop, or None if it may continue."""
        if self.is_leave_requested():
            return "This lab has left the federation."
        if time.monotonic() > self._deadline:
            return f"This lab has reached its time limit of {self._options.max_hours:g} h."
        return None

    def get_availability(self) -> Availability:
        if is_flag_set("pause"):
            return Availability.PAUSED
        if self._options.is_within_training_hours(datetime.now().time()):
            return Availability.READY
        return Availability.OUTSIDE_HOURS
