"""Files and Hub data sets, read as conversations."""
