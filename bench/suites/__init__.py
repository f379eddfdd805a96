"""The benchmark suites.

A module of kernel suites has `generate_jobs`, whose rows the runner checks and times one by one.
A module of integration suites has `generate_groups`, and measures its rows itself.
The module `serving` starts servers, runs alone, and writes its rows itself.
"""
