"""The parts of `drafthead bench`. Each yields the rows of one table."""
