"""Every use of another library's private API, apart from DeepSpeed's in `optimization/deepspeed_engine.py`.

`tests/test_private_apis.py` tests each, and pyproject.toml caps those that training relies on at the tested version.
"""
