"""The parts of the suite `serving`.

The modules `vllm` and `sglang` each import their engine, and have the same names:
`get_server_arguments`, `read_server_settings`, `create_client_parser` and `run_load`.
"""
