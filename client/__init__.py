"""The `onecard` command and the Python client it is built on."""
