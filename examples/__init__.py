"""Example jobs, shipped with the package so that `onecard demo` runs anywhere."""
