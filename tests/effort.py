"""DRAFTHEAD_TEST_EFFORT=20 makes the tests with random cases try twenty times as many."""

import os

EFFORT = int(os.environ.get("DRAFTHEAD_TEST_EFFORT", 1))
