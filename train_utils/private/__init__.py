"""Every use of another library's private API, apart from DeepSpeed's in `optimization/deepspeed_engine.py`.

A newer version may have changed any of them. Each then does without, or stops and names the version to install.
`tests/test_private_apis.py` tests both.
"""
