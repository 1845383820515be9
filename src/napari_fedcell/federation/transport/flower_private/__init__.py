"""Every use of Flower's private modules. Review this package when the pinned version changes.

The stock processes cannot be used as they are: a SuperNode runs whatever code the server offers, and a
SuperLink's port carries a Control API without authentication. So the SuperLink's state and Fleet service
run inside the server without a port, and a client uses only the four Fleet endpoints for messages.
"""
