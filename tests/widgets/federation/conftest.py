from federation.conftest import *  # noqa: F403  (the fixtures that start servers)
