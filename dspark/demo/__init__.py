"""The implementation of `dspark demo`."""
