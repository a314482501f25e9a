"""Code shared by the test files.

- `catalog`: the public tests, and markers that parametrize over them.
- `datasets`, `screens`: fixture files, seeded data, and one table for every screen.
- `containers`: the same values in each supported container type.
- `random_calls`: seeded calls with random data and keywords, for fuzzing.
- `oracles`, `replay`, `designs`, `call_oracle`: reference implementations of the statistics, the
  calibrations, clusters and circular shifts, and a complete call. They do not import distkern.
- `assertions`: comparisons of results with each other and with the reference implementations.
"""
